//! A stream on which copies run in order, and are seen to finish without blocking.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use crate::context::Entered;
use crate::driver::Handle;
use crate::list::TILE_BYTES;
use crate::pinned::PinnedBuffer;
use crate::{Allocation, Allocator, Context, CopyList, Result, Span, any_stream_waits};

pub(crate) const EVENT_DISABLE_TIMING: u32 = 2;
/// As in the kernel's launch bounds. A block of this size has a multiprocessor to itself.
const BLOCK_THREADS: u32 = 1024;
const WARP_THREADS: u32 = 32;
const TILES_PER_BLOCK: u64 = (BLOCK_THREADS / WARP_THREADS) as u64;
/// As in the kernel, which takes this many as its arguments.
const MAX_SPANS: usize = 64;
/// Loading the kernel waits for the application's, so a process that seldom has short copies side by side never does.
const SPANS_WORTH_A_LOAD: usize = 256;
/// With this many under way the GPU has work, and short copies gain by waiting for company.
const BUSY: usize = 2;
/// Enough to keep the GPU busy. It bounds both the tables and the driver's own queue, which blocks when full.
const MAX_RUNNING: usize = 16;
const MIN_TABLE_SIZE: usize = 256 << 10;

/// The kernel searches its table, which would be slow across PCIe, so it gets a copy on the GPU.
struct Table {
    host: PinnedBuffer,
    device: Allocation,
}

enum Copies {
    List(Arc<CopyList>),
    One(Span),
    Spans(Vec<Span>),
}

struct Launch<T> {
    tokens: VecDeque<T>,
    state: State,
    table: Option<Table>,
}

enum State {
    Running(Handle),
    Over(Result<()>),
}

/// Runs [`CopyList`]s in order. Each carries a token, which comes back with its result.
pub struct CopyQueue<T> {
    context: &'static Context,
    stream: Handle,
    max_blocks: u64,
    /// Short copies that will share a launch, and their tokens.
    held: (Vec<Span>, VecDeque<T>),
    /// How many of those have gone one by one, for want of the kernel.
    unshared: usize,
    waiting: VecDeque<(Copies, VecDeque<T>)>,
    running: VecDeque<Launch<T>>,
    spare_events: Vec<Handle>,
    /// Freeing one would synchronise the device, so they are kept until the queue goes.
    spare_tables: Vec<Table>,
}

impl<T> CopyQueue<T> {
    /// A queue whose kernels take at most `percent` of the GPU's multiprocessors, and at least one.
    pub fn new(context: &'static Context, percent: u8) -> Result<Self> {
        Ok(Self {
            context,
            stream: context.create_stream(&context.enter()?)?,
            max_blocks: (u64::from(context.gpu().multiprocessors) * u64::from(percent) / 100).max(1),
            held: Default::default(),
            unshared: 0,
            waiting: VecDeque::new(),
            running: VecDeque::new(),
            spare_events: Vec::new(),
            spare_tables: Vec::new(),
        })
    }

    /// The context that the copies run in.
    pub fn context(&self) -> &'static Context {
        self.context
    }

    /// Whether every token has come back.
    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.held.0.is_empty()
    }

    /// Queues the copies.
    ///
    /// # Safety
    ///
    /// Every range, and any pinned ids, must stay valid until `poll` returns the token. A list of several ranges may name only
    /// memory that a kernel can reach.
    pub unsafe fn submit(&mut self, list: impl Into<Arc<CopyList>>, token: T) {
        self.release_held();
        self.start_or_queue(Copies::List(list.into()), [token].into());
    }

    /// Queues a short copy, which starts with its neighbours at a later `poll`, `submit` or `start_if_idle`.
    ///
    /// # Safety
    ///
    /// As for `submit`, and a kernel must be able to reach both ranges. It must not depend on another that is held.
    pub unsafe fn hold(&mut self, span: Span, token: T) {
        self.held.0.push(span);
        self.held.1.push_back(token);
        if self.held.0.len() == MAX_SPANS {
            self.release_held();
        }
    }

    /// Starts what is held, if the GPU has nothing else of ours to do.
    pub fn start_if_idle(&mut self) {
        if self.running.is_empty() {
            self.release_held();
        }
    }

    fn release_held(&mut self) {
        if self.held.0.is_empty() {
            return;
        }
        let (spans, tokens) = std::mem::take(&mut self.held);
        if spans.len() > 1 && self.has_kernel_for(spans.len()) {
            return self.start_or_queue(Copies::Spans(spans), tokens);
        }
        for (span, token) in spans.into_iter().zip(tokens) {
            self.start_or_queue(Copies::One(span), [token].into());
        }
    }

    fn has_kernel_for(&mut self, spans: usize) -> bool {
        if !self.context.has_kernels() {
            self.unshared += spans;
        }
        if self.unshared > SPANS_WORTH_A_LOAD && !any_stream_waits() {
            // Without the kernel they are only slower.
            let _ = self.context.load_kernel();
            self.unshared = 0;
        }
        self.context.has_kernels()
    }

    fn start_or_queue(&mut self, copies: Copies, tokens: VecDeque<T>) {
        if self.running.len() < MAX_RUNNING {
            self.start(&copies, tokens);
        } else {
            self.waiting.push_back((copies, tokens));
        }
    }

    /// The oldest token and its result, once the GPU no longer touches its memory.
    pub fn poll(&mut self) -> Option<(T, Result<()>)> {
        if self.running.len() < BUSY {
            self.release_held();
        }
        let result = match self.running.front()?.state {
            State::Over(ref result) => result.clone(),
            State::Running(event) => {
                let result = self.has_passed(event).map(|has_passed| has_passed.then_some(())).transpose()?;
                self.spare_events.push(event);
                self.running[0].state = State::Over(result.clone());
                result
            }
        };
        let token = self.running[0].tokens.pop_front()?;
        if let Some(launch) = self.running.pop_front_if(|launch| launch.tokens.is_empty()) {
            self.spare_tables.extend(launch.table);
            if let Some((copies, tokens)) = self.waiting.pop_front() {
                self.start(&copies, tokens);
            }
        }
        Some((token, result))
    }

    fn has_passed(&self, event: Handle) -> Result<bool> {
        let entered = self.context.enter()?;
        // SAFETY: the event is ours, and its context still exists.
        unsafe { self.context.driver.event_is_done(event) }.inspect_err(|_| self.drain(&entered))
    }

    /// After an error we cannot tell what still runs, and a failed copy must not touch memory later.
    fn drain(&self, _entered: &Entered) {
        // SAFETY: the stream is ours, and its context still exists.
        let _ = unsafe { self.context.driver.cuStreamSynchronize(self.stream) };
    }

    fn start(&mut self, copies: &Copies, tokens: VecDeque<T>) {
        let mut table = None;
        let event = self.context.enter().and_then(|entered| {
            let queued = match copies {
                Copies::List(list) => self.enqueue_list(list, &mut table),
                Copies::One(span) => self.enqueue_span(*span),
                Copies::Spans(spans) => self.enqueue_spans(spans),
            };
            queued.and_then(|()| self.record_event()).inspect_err(|_| self.drain(&entered))
        });
        let state = event.map_or_else(|error| State::Over(Err(error)), State::Running);
        self.running.push_back(Launch { tokens, state, table });
    }

    fn enqueue_span(&self, Span { source, destination, length }: Span) -> Result<()> {
        // SAFETY: the caller of `submit` or `hold` vouches for the ranges.
        unsafe { self.context.driver.cuMemcpyAsync(destination, source, length as usize, self.stream) }
    }

    fn enqueue_spans(&mut self, spans: &[Span]) -> Result<()> {
        let mut all = [Span::default(); MAX_SPANS];
        all[..spans.len()].copy_from_slice(spans);
        let tiles_each = spans.iter().map(|span| span.length.div_ceil(TILE_BYTES)).max().unwrap_or(1);
        let tiles = tiles_each * spans.len() as u64;
        let warps = tiles.div_ceil(self.max_blocks).min(TILES_PER_BLOCK);
        let parameters = [all.as_ptr().cast(), (&raw const tiles_each).cast(), (&raw const tiles).cast()];
        // SAFETY: the parameters are the kernel's, and the caller of `hold` vouches for the ranges.
        unsafe { self.launch(self.context.kernels()?.spans, tiles, warps, parameters) }
    }

    fn enqueue_list(&mut self, list: &CopyList, table: &mut Option<Table>) -> Result<()> {
        if let Some(span) = list.as_one_span() {
            return self.enqueue_span(span);
        } else if list.run_count() == 0 {
            return Ok(());
        }
        let (kernel, size) = (self.context.kernels()?.table, list.table_size());
        let table = table.insert(self.table_of(size)?);
        let (on_host, on_gpu) = (table.host.address(), table.device.address());
        for upload in list.write_table(table.host.as_mut_slice(), on_host) {
            self.enqueue_span(Span { destination: on_gpu + upload.destination, ..upload })?;
        }
        let arguments = [on_gpu, list.run_count(), list.tile_count()];
        let parameters = arguments.each_ref().map(|argument| ptr::from_ref(argument).cast());
        // SAFETY: the launch keeps the table, the parameters are the kernel's, and the caller of `submit`
        // vouches for the ranges.
        unsafe { self.launch(kernel, list.tile_count(), TILES_PER_BLOCK, parameters) }
    }

    /// With `warps` in a block, and as many blocks as the tiles need and our share allows.
    unsafe fn launch(
        &self,
        kernel: Handle,
        tiles: u64,
        warps: u64,
        parameters: [*const c_void; 3],
    ) -> Result<()> {
        let (blocks, threads) =
            (tiles.div_ceil(warps).min(self.max_blocks) as u32, warps as u32 * WARP_THREADS);
        let (driver, stream, parameters) = (self.context.driver, self.stream, parameters.as_ptr());
        // SAFETY: the caller vouches for the parameters.
        unsafe {
            driver.cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, ptr::null())
        }
    }

    fn table_of(&mut self, size: usize) -> Result<Table> {
        if let Some(index) = self.spare_tables.iter().rposition(|table| table.host.size() >= size) {
            return Ok(self.spare_tables.remove(index));
        }
        let size = size.next_power_of_two().max(MIN_TABLE_SIZE);
        Ok(Table {
            host: PinnedBuffer::zeroed(self.context, size)?,
            device: Allocation::new(self.context, Allocator::Plain, size)?,
        })
    }

    fn record_event(&mut self) -> Result<Handle> {
        let (driver, mut event) = (self.context.driver, self.spare_events.pop().unwrap_or(0));
        // SAFETY: the event and the stream are ours, and their context is current.
        unsafe {
            if event == 0 {
                driver.cuEventCreate(&mut event, EVENT_DISABLE_TIMING)?;
            }
            driver.cuEventRecord(event, self.stream).inspect_err(|_| self.spare_events.push(event))?;
        }
        Ok(event)
    }
}

impl<T> Drop for CopyQueue<T> {
    fn drop(&mut self) {
        let Ok(entered) = self.context.enter() else { return };
        self.drain(&entered);
        let running = self
            .running
            .iter()
            .filter_map(|launch| if let State::Running(event) = &launch.state { Some(event) } else { None });
        // SAFETY: the events and the stream are ours and idle.
        unsafe {
            for &event in self.spare_events.iter().chain(running) {
                let _ = self.context.driver.cuEventDestroy_v2(event);
            }
            let _ = self.context.driver.cuStreamDestroy_v2(self.stream);
        }
    }
}
