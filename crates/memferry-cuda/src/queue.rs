//! A stream on which copies run in order, and whose completions can be polled without blocking.
//!
//! A queue makes no call that can block. It asks its owner for the stream, the kernel and the tables that it lacks
//! (see [`Need`]), and it launches nothing while another thread of ours has stalled the driver.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::driver::Handle;
use crate::kernels::{Grid, parameters};
use crate::list::{Position, TILE_BYTES};
use crate::progress::{Mark, ProgressWord};
use crate::supplies::{Need, Supplies, Table};
use crate::{Context, CopyList, Error, Result, Span, any_stream_waits, bus};

pub(crate) const EVENT_DISABLE_TIMING: u32 = 2;
/// The number of spans that the kernel takes as its arguments.
const MAX_SPANS: usize = 64;
/// A list across the bus of up to this many spans and bytes, such as a staging slot's, is passed as arguments.
const SHORT_LIST_SPANS: u64 = 2 * MAX_SPANS as u64;
const SHORT_LIST_BYTES: u64 = 1 << 20;
/// With this many blocks, each tile of a staging slot has a warp of its own.
const SHORT_LIST_BLOCKS: u64 = 4;
/// Loading the kernel waits for the application's kernels, so short copies trigger a load only once this many of them
/// could have shared a launch.
const SPANS_WORTH_A_LOAD: usize = 256;
/// Held copies start once they have this many bytes, so that the GPU works on some while the rest are being prepared.
const FULL_LAUNCH_BYTES: u64 = 16 << 20;
/// Copies of this size take the GPU about as long as the CPU needs to prepare them.
const LARGE_SPAN: u64 = 256 << 10;
/// Enough launches to keep the GPU busy. This bounds both the tables and the driver's queue, which blocks when full.
const MAX_RUNNING: usize = 16;

enum Copies {
    List(Arc<CopyList>),
    One(Span),
    Spans(Vec<Span>),
    /// A short list across the bus, such as a staging slot's. Uploading a table would take as long as its copies.
    ShortList(Vec<Span>),
    /// What is left of a list that the copy engines make, a batch at a time.
    ForEngines(Arc<CopyList>, Position),
}

impl Copies {
    /// The size of the table that the kernel reads these copies from, if they need one.
    fn table_size(&self) -> Option<usize> {
        match self {
            Self::List(list)
                if list.run_count() + list.matrices.count() > 0 && list.as_one_span().is_none() =>
            {
                Some(list.matrices.table_size() + list.table_size())
            }
            _ => None,
        }
    }

    fn needs_kernel(&self) -> bool {
        matches!(self, Self::Spans(_) | Self::ShortList(_)) || self.table_size().is_some()
    }
}

/// Whether a list is a few spans that the kernel can take as the arguments of one or two launches.
fn is_short(list: &CopyList) -> bool {
    list.is_plain_spans()
        && (2..=SHORT_LIST_SPANS).contains(&list.span_count())
        && list.bytes() <= SHORT_LIST_BYTES
}

struct Launch<T> {
    /// Empty for a batch that is not the last of its list.
    tokens: VecDeque<T>,
    state: State,
    table: Option<Table>,
    /// The list, if the launch leaves checksums for it in the table.
    summed: Option<Arc<CopyList>>,
}

enum State {
    /// The event that follows the launch, and perhaps a mark at the same point.
    Running(Handle, Option<Mark>),
    /// The driver has reported an error. We cannot tell what still runs, and a failed copy must not touch memory later,
    /// so the owner is asked to wait for the stream.
    Failed(Error),
    Over(Result<()>),
}

/// Runs [`CopyList`]s in order. Each carries a token, which comes back with its result.
pub struct CopyQueue<T> {
    context: &'static Context,
    /// The queue's stream, or 0 until it has been supplied.
    stream: Handle,
    progress: Option<ProgressWord>,
    max_blocks: u64,
    engine_threshold: Option<u64>,
    /// Short copies that will share a launch, and their tokens.
    held: (Vec<Span>, VecDeque<T>),
    held_bytes: u64,
    /// How many short copies were launched one by one because the kernel was not loaded.
    launched_singly: usize,
    waiting: VecDeque<(Copies, VecDeque<T>)>,
    running: VecDeque<Launch<T>>,
    /// The error of an earlier batch of the list that is finishing now.
    batch_failure: Option<Error>,
    /// A [`Need`] has been handed out, and its supplies have not come back.
    awaits_supplies: bool,
    spare_events: Vec<Handle>,
    spare_tables: Vec<Table>,
}

impl<T> CopyQueue<T> {
    /// A queue whose kernels take at most `percent` of the GPU's multiprocessors, and at least one.
    pub fn new(context: &'static Context, percent: u8) -> Self {
        Self {
            context,
            stream: 0,
            progress: None,
            max_blocks: context.gpu().share_of_multiprocessors(percent),
            engine_threshold: None,
            held: Default::default(),
            held_bytes: 0,
            launched_singly: 0,
            waiting: VecDeque::new(),
            running: VecDeque::new(),
            batch_failure: None,
            awaits_supplies: false,
            spare_events: Vec::new(),
            spare_tables: Vec::new(),
        }
    }

    /// Sets the average length of span from which a list across the bus goes to the copy engines. `None` is the default.
    pub fn set_engine_threshold(&mut self, bytes: Option<u64>) {
        self.engine_threshold = bytes;
    }

    /// Whether every token has come back, and no supplies are on their way.
    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty() && self.held.0.is_empty() && !self.awaits_supplies
    }

    /// Queues the copies.
    ///
    /// # Safety
    ///
    /// Every range, and any pinned ids, must stay valid until `poll` returns the token. A list of several ranges may
    /// name only memory that a kernel can reach.
    pub unsafe fn submit(&mut self, list: impl Into<Arc<CopyList>>, token: T) {
        self.release_held();
        let list: Arc<CopyList> = list.into();
        let copies = match list.bus_direction() {
            Some(_) if bus::suits_copy_engines(&list, self.engine_threshold, self.context.driver) => {
                Copies::ForEngines(list, Position::default())
            }
            Some(_) if is_short(&list) => {
                let mut position = Position::default();
                Copies::ShortList(std::iter::from_fn(|| list.next_span(&mut position)).collect())
            }
            _ => Copies::List(list),
        };
        self.waiting.push_back((copies, [token].into()));
        self.start_waiting();
    }

    /// Queues a short copy, which starts with its neighbours at a later `poll`, `submit` or `start_if_idle`.
    ///
    /// # Safety
    ///
    /// As for `submit`, and a kernel must be able to reach both ranges. It must not depend on another held copy.
    pub unsafe fn hold(&mut self, span: Span, token: T) {
        self.held.0.push(span);
        self.held.1.push_back(token);
        self.held_bytes += span.length;
        if self.held.0.len() == MAX_SPANS || self.held_bytes >= FULL_LAUNCH_BYTES {
            self.release_held();
        }
    }

    /// Starts the held copies, if the GPU has nothing else of ours to do.
    pub fn start_if_idle(&mut self) {
        if self.running.is_empty() && self.waiting.is_empty() {
            self.release_held();
        }
    }

    /// What the queue lacks to go on. The owner must [fetch](Need::fetch) it and pass it to [`supply`](Self::supply).
    pub fn take_need(&mut self) -> Option<Need> {
        if self.awaits_supplies {
            return None;
        }
        let need = match self.running.front() {
            Some(Launch { state: State::Failed(_), .. }) => Need::drain_stream(self.context, self.stream),
            _ => self.need_of(&self.waiting.front()?.0).filter(|_| self.running.len() < MAX_RUNNING)?,
        };
        self.awaits_supplies = true;
        Some(need)
    }

    /// Takes what a [`Need`] fetched. If that failed, so does the launch that was waiting for it.
    pub fn supply(&mut self, supplies: Supplies) {
        self.awaits_supplies = false;
        if supplies.is_drained
            && let Some(launch) = self.running.front_mut()
            && let State::Failed(error) = &launch.state
        {
            launch.state = State::Over(Err(error.clone()));
        }
        self.stream = supplies.stream.unwrap_or(self.stream);
        self.progress = self.progress.take().or(supplies.progress);
        self.spare_tables.extend(supplies.table);
        let is_still_lacking = self.waiting.front().is_some_and(|(next, _)| self.need_of(next).is_some());
        if let Some(error) = supplies.failure.filter(|_| is_still_lacking) {
            match self.waiting.pop_front() {
                // Short copies do not need the kernel: launching them one by one is only slower.
                Some((Copies::Spans(spans), tokens)) if self.stream != 0 => {
                    self.launched_singly = 0;
                    for (span, token) in spans.into_iter().zip(tokens).rev() {
                        self.waiting.push_front((Copies::One(span), [token].into()));
                    }
                }
                Some((_, tokens)) => {
                    let state = State::Over(Err(error));
                    self.running.push_back(Launch { tokens, state, table: None, summed: None })
                }
                None => {}
            }
        }
        self.start_waiting();
    }

    /// Whether any spare table is larger than the usual size, and so worth freeing when it goes unused.
    pub fn has_large_tables(&self) -> bool {
        self.spare_tables.iter().any(Table::is_large)
    }

    /// Removes the large tables that no launch has used since the last call. Dropping them waits for the GPU.
    pub fn take_unused_tables(&mut self) -> Vec<Table> {
        let is_unused = |table: &mut Table| !std::mem::take(&mut table.was_used) && table.is_large();
        self.spare_tables.extract_if(.., is_unused).collect()
    }

    /// The oldest token and its result, once the GPU no longer touches its memory.
    pub fn poll(&mut self) -> Option<(T, Result<()>)> {
        self.start_waiting();
        if self.should_release_held() {
            self.release_held();
        }
        let result = match self.running.front()?.state {
            State::Over(ref result) => result.clone(),
            State::Failed(_) => return None,
            State::Running(event, mark) => {
                let outcome =
                    self.has_passed(event, mark).map(|has_passed| has_passed.then_some(())).transpose()?;
                self.spare_events.push(event);
                if let Err(error) = outcome {
                    self.running[0].state = State::Failed(error);
                    return None;
                }
                self.running[0].state = State::Over(Ok(()));
                Ok(())
            }
        };
        if let Launch { summed, table: Some(table), .. } = &mut self.running[0]
            && let Some(list) = summed.take().filter(|_| result.is_ok())
            && let Some(sums) = &list.sums
        {
            sums.finish(&table.host.as_mut_slice()[list.offsets_of_sums()[1]..]);
        }
        let Some(token) = self.running[0].tokens.pop_front() else {
            self.running.pop_front();
            self.batch_failure = self.batch_failure.take().or(result.err());
            return None;
        };
        if let Some(launch) = self.running.pop_front_if(|launch| launch.tokens.is_empty()) {
            self.spare_tables.extend(launch.table);
        }
        Some((token, self.batch_failure.take().map_or(result, Err)))
    }

    /// Whether the next [`poll`](Self::poll) would give the copy engines another batch of a list.
    pub fn has_batch_to_submit(&self) -> bool {
        matches!(self.waiting.front(), Some((Copies::ForEngines(..), _)))
            && self.running.len() < MAX_RUNNING
            && self.stream != 0
            && self.context.unless_stalled().is_some()
    }

    /// While the GPU has work, held copies lose nothing by waiting for more to share their launch. Small ones do not keep
    /// it busy, so they take a second launch at once. Large ones wait for half a full one.
    fn should_release_held(&self) -> bool {
        match self.running.len() + self.waiting.len() {
            0 => true,
            1 => {
                let are_small = self.held_bytes < LARGE_SPAN * self.held.0.len() as u64;
                are_small || self.held_bytes >= FULL_LAUNCH_BYTES / 2
            }
            _ => false,
        }
    }

    fn release_held(&mut self) {
        if self.held.0.is_empty() {
            return;
        }
        let (spans, tokens) = std::mem::take(&mut self.held);
        self.held_bytes = 0;
        if spans.len() > 1 && self.is_worth_the_kernel(spans.len()) {
            self.waiting.push_back((Copies::Spans(spans), tokens));
        } else {
            let singly =
                spans.into_iter().zip(tokens).map(|(span, token)| (Copies::One(span), [token].into()));
            self.waiting.extend(singly);
        }
        self.start_waiting();
    }

    fn is_worth_the_kernel(&mut self, spans: usize) -> bool {
        if self.context.has_kernels() {
            return true;
        }
        self.launched_singly += spans;
        self.launched_singly > SPANS_WORTH_A_LOAD && !any_stream_waits()
    }

    fn need_of(&self, copies: &Copies) -> Option<Need> {
        let need = Need {
            context: self.context,
            stream: self.stream == 0,
            kernel: copies.needs_kernel() && !self.context.has_kernels(),
            table_size: copies.table_size().filter(|&size| self.find_table(size).is_none()),
            stream_to_drain: None,
        };
        (need.stream || need.kernel || need.table_size.is_some()).then_some(need)
    }

    fn find_table(&self, size: usize) -> Option<usize> {
        // The smallest that fits, so that a large table which is no longer needed goes unused.
        let fitting = self.spare_tables.iter().enumerate().filter(|(_, table)| table.host.size() >= size);
        fitting.rev().min_by_key(|(_, table)| table.host.size()).map(|(index, _)| index)
    }

    fn start_waiting(&mut self) {
        while self.running.len() < MAX_RUNNING
            && self.waiting.front().is_some_and(|(next, _)| self.need_of(next).is_none())
            && let Some(_unstalled) = self.context.unless_stalled()
            && let Some((mut copies, tokens)) = self.waiting.pop_front()
        {
            let mut launch = self.start(&mut copies);
            if matches!(&copies, Copies::ForEngines(list, position) if !list.is_at_end(*position)) {
                self.running.push_back(launch);
                // A batch takes long to queue, so the caller gets to do other things before the next.
                return self.waiting.push_front((copies, tokens));
            }
            launch.tokens = tokens;
            self.running.push_back(launch);
        }
    }

    fn has_passed(&self, event: Handle, mark: Option<Mark>) -> Result<bool> {
        if self.progress.as_ref().zip(mark).is_some_and(|(progress, mark)| progress.has_passed(mark)) {
            return Ok(true);
        }
        // SAFETY: the event is ours, and of this context.
        unsafe { self.context.event_is_done(event) }
    }

    /// Queues the copies, or the next batch of a list for the copy engines. Returns the launch without its tokens.
    fn start(&mut self, copies: &mut Copies) -> Launch<T> {
        // The position moves on even if the context has gone, so that the list comes to its end.
        let batch: Vec<_> = match copies {
            Copies::ForEngines(list, position) => {
                std::iter::from_fn(|| list.next_span(position)).take(bus::SPANS_PER_BATCH).collect()
            }
            _ => Vec::new(),
        };
        let index = copies.table_size().and_then(|size| self.find_table(size));
        let mut table = index.map(|index| self.spare_tables.remove(index));
        let state = self.context.enter().and_then(|_entered| {
            let queued = match copies {
                Copies::List(list) => self.enqueue_list(list, table.as_mut()),
                Copies::One(span) => self.enqueue_span(*span),
                Copies::Spans(spans) => self.enqueue_spans(spans, self.max_blocks),
                Copies::ShortList(spans) => {
                    spans.chunks(MAX_SPANS).try_for_each(|spans| self.enqueue_spans(spans, SHORT_LIST_BLOCKS))
                }
                // SAFETY: the stream is ours, its context is current, and the caller of `submit` vouches for the ranges.
                Copies::ForEngines(..) => unsafe { bus::enqueue(&batch, self.context.driver, self.stream) },
            };
            queued?;
            let mark = self.mark_if_alone(copies);
            Ok(State::Running(self.record_event()?, mark))
        });
        let state = state.unwrap_or_else(State::Failed);
        let summed = match copies {
            Copies::List(list) if list.sums.is_some() => Some(list.clone()),
            _ => None,
        };
        Launch { tokens: VecDeque::new(), state, table, summed }
    }

    /// Marks the end of a lone short copy, for which somebody is probably waiting. Others are not worth the extra call.
    fn mark_if_alone(&mut self, copies: &Copies) -> Option<Mark> {
        let is_alone = matches!(copies, Copies::One(_)) && self.running.is_empty() && self.waiting.is_empty();
        // SAFETY: the stream is ours, its context is current, and the queue waits for it before dropping the word.
        unsafe { self.progress.as_mut().filter(|_| is_alone)?.mark(self.stream) }.ok()
    }

    fn enqueue_span(&self, Span { source, destination, length }: Span) -> Result<()> {
        // SAFETY: the caller of `submit` or `hold` vouches for the ranges.
        unsafe { self.context.driver.cuMemcpyAsync(destination, source, length as usize, self.stream) }
    }

    fn enqueue_spans(&mut self, spans: &[Span], max_blocks: u64) -> Result<()> {
        let mut all = [Span::default(); MAX_SPANS];
        all[..spans.len()].copy_from_slice(spans);
        let tiles_each = spans.iter().map(|span| span.length.div_ceil(TILE_BYTES)).max().unwrap_or(1);
        let tiles = tiles_each * spans.len() as u64;
        let grid = Grid::for_tiles(tiles, max_blocks.min(self.max_blocks));
        let parameters = [all.as_ptr().cast(), (&raw const tiles_each).cast(), (&raw const tiles).cast()];
        // SAFETY: the parameters are the kernel's, and the caller of `submit` or `hold` vouches for the ranges.
        unsafe { grid.launch(self.context.driver, self.context.kernels()?.spans, self.stream, &parameters) }
    }

    fn enqueue_list(&mut self, list: &CopyList, table: Option<&mut Table>) -> Result<()> {
        let Some(table) = table else {
            return list.as_one_span().map_or(Ok(()), |span| self.enqueue_span(span));
        };
        table.was_used = true;
        let (kernels, crosses_bus) = (self.context.kernels()?, list.bus_direction().is_some());
        let (on_host, on_gpu) = (table.host.address(), table.device.address());
        // The matrices come first in the table, and the runs after them.
        let (for_matrices, for_runs) = table.host.as_mut_slice().split_at_mut(list.matrices.table_size());
        let runs_start = for_matrices.len() as u64;
        if list.matrices.count() > 0 {
            list.matrices.write_table(for_matrices);
            self.enqueue_span(Span { source: on_host, destination: on_gpu, length: runs_start })?;
            let arguments = [on_gpu, list.matrices.group_count(), list.matrices.tile_count()];
            self.launch_on_table(kernels.convert, arguments, crosses_bus.then_some(bus::CONVERTING_BLOCKS))?;
        }
        if list.run_count() > 0 {
            for upload in list.write_table(for_runs, on_host + runs_start) {
                self.enqueue_span(Span { destination: on_gpu + runs_start + upload.destination, ..upload })?;
            }
            let (table, runs, tiles) = (on_gpu + runs_start, list.run_count(), list.tile_count());
            let max_blocks = crosses_bus.then(|| bus::blocks_for(list.span_count(), list.bytes()));
            let Some(sums) = &list.sums else {
                return self.launch_on_table(
                    kernels.table,
                    [table, runs, tiles, crosses_bus.into()],
                    max_blocks,
                );
            };
            let [input, output] = list.offsets_of_sums().map(|offset| runs_start + offset as u64);
            let (sums_on_gpu, length) = (on_gpu + output, sums.output_size());
            // SAFETY: the range is within the table, which the launch keeps.
            unsafe { self.context.driver.cuMemsetD8Async(sums_on_gpu, 0, length, self.stream)? };
            let arguments = [table, runs, tiles, on_gpu + input, sums_on_gpu, sums.also_copies.into()];
            self.launch_on_table(kernels.sum, arguments, max_blocks)?;
            self.enqueue_span(Span {
                source: sums_on_gpu,
                destination: on_host + output,
                length: length as u64,
            })?;
        }
        Ok(())
    }

    /// The first three arguments are the table's address, its entries and their tiles.
    fn launch_on_table<const N: usize>(
        &self,
        kernel: Handle,
        arguments: [u64; N],
        max_blocks: Option<u64>,
    ) -> Result<()> {
        let grid = Grid::for_tiles(arguments[2], max_blocks.unwrap_or(u64::MAX).min(self.max_blocks));
        // SAFETY: the launch keeps the table, the parameters are the kernel's, and the caller of `submit`
        // vouches for the ranges.
        unsafe { grid.launch(self.context.driver, kernel, self.stream, &parameters(&arguments)) }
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
        let Some(_entered) = self.context.enter().ok().filter(|_| self.stream != 0) else { return };
        // SAFETY: the stream is ours, and its context still exists.
        let _ = unsafe { self.context.driver.cuStreamSynchronize(self.stream) };
        let running = self.running.iter().filter_map(|launch| {
            if let State::Running(event, _) = &launch.state { Some(event) } else { None }
        });
        // SAFETY: the events and the stream are ours and idle.
        unsafe {
            for &event in self.spare_events.iter().chain(running) {
                let _ = self.context.driver.cuEventDestroy_v2(event);
            }
            let _ = self.context.driver.cuStreamDestroy_v2(self.stream);
        }
    }
}
