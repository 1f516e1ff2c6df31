//! A stream on which copies run in order, and are seen to finish without blocking.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use crate::context::Entered;
use crate::driver::Handle;
use crate::pinned::PinnedBuffer;
use crate::{Allocation, Allocator, Context, CopyList, Result};

pub(crate) const EVENT_DISABLE_TIMING: u32 = 2;
/// As in the kernel's launch bounds. A block of this size has a multiprocessor to itself.
const BLOCK_THREADS: u32 = 1024;
const TILES_PER_BLOCK: u64 = BLOCK_THREADS as u64 / 32;
/// Enough to keep the GPU busy. It bounds both the tables and the driver's own queue, which blocks when full.
const MAX_RUNNING: usize = 16;
const MIN_TABLE_SIZE: usize = 256 << 10;

/// The kernel searches its table, which would be slow across PCIe, so it gets a copy on the GPU.
struct Table {
    host: PinnedBuffer,
    device: Allocation,
}

struct Launch<T> {
    token: T,
    event: Result<Handle>,
    table: Option<Table>,
}

/// Runs [`CopyList`]s in order. Each carries a token, which comes back with its result.
pub struct CopyQueue<T> {
    context: &'static Context,
    stream: Handle,
    max_blocks: u64,
    waiting: VecDeque<(Arc<CopyList>, T)>,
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
        self.running.is_empty()
    }

    /// Queues the copies.
    ///
    /// # Safety
    ///
    /// Every range must stay valid until `poll` returns the token. A list of several ranges may name only
    /// memory that a kernel can reach.
    pub unsafe fn submit(&mut self, list: impl Into<Arc<CopyList>>, token: T) {
        let list = list.into();
        if self.running.len() < MAX_RUNNING {
            self.start(&list, token);
        } else {
            self.waiting.push_back((list, token));
        }
    }

    /// The oldest list's token and result, once the GPU no longer touches its memory.
    pub fn poll(&mut self) -> Option<(T, Result<()>)> {
        let result = match &self.running.front()?.event {
            Ok(event) => match self.has_passed(*event) {
                Ok(false) => return None,
                passed => passed.map(drop),
            },
            Err(error) => Err(error.clone()),
        };
        let launch = self.running.pop_front()?;
        self.spare_events.extend(launch.event);
        self.spare_tables.extend(launch.table);
        if let Some((list, token)) = self.waiting.pop_front() {
            self.start(&list, token);
        }
        Some((launch.token, result))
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

    fn start(&mut self, list: &CopyList, token: T) {
        let mut table = None;
        let event = self.context.enter().and_then(|entered| {
            self.enqueue(list, &mut table)
                .and_then(|()| self.record_event())
                .inspect_err(|_| self.drain(&entered))
        });
        self.running.push_back(Launch { token, event, table });
    }

    fn enqueue(&mut self, list: &CopyList, table: &mut Option<Table>) -> Result<()> {
        let driver = self.context.driver;
        if let Some((source, destination, length)) = list.as_one_span() {
            // SAFETY: the caller of `submit` vouches for the ranges.
            return unsafe { driver.cuMemcpyAsync(destination, source, length as usize, self.stream) };
        }
        if list.run_count() == 0 {
            return Ok(());
        }
        let (kernel, size) = (self.context.kernel()?, list.table_size());
        let table = table.insert(self.table_of(size)?);
        list.write_table(table.host.as_mut_slice());
        let arguments = [table.device.address(), list.run_count(), list.tile_count()];
        let parameters = arguments.each_ref().map(|argument| ptr::from_ref(argument).cast::<c_void>());
        let blocks = list.tile_count().div_ceil(TILES_PER_BLOCK).min(self.max_blocks) as u32;
        // SAFETY: the launch keeps the table, the parameters are the kernel's, and the caller of `submit`
        // vouches for the ranges.
        unsafe {
            driver.cuMemcpyAsync(table.device.address(), table.host.address(), size, self.stream)?;
            driver.cuLaunchKernel(
                kernel,
                blocks,
                1,
                1,
                BLOCK_THREADS,
                1,
                1,
                0,
                self.stream,
                parameters.as_ptr(),
                ptr::null(),
            )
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
        let running = self.running.iter().filter_map(|launch| launch.event.as_ref().ok());
        // SAFETY: the events and the stream are ours and idle.
        unsafe {
            for &event in self.spare_events.iter().chain(running) {
                let _ = self.context.driver.cuEventDestroy_v2(event);
            }
            let _ = self.context.driver.cuStreamDestroy_v2(self.stream);
        }
    }
}
