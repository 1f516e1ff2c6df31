//! Streams, events and the kernel. Work runs only when somebody asks after it, and not before a delay.

use std::collections::{HashMap, VecDeque};
use std::ffi::{CStr, c_char, c_void};
use std::time::{Duration, Instant};

use crate::Out;
use crate::machine::Machine;
use crate::memory::AddressSpace;
use crate::status::{
    ILLEGAL_ADDRESS, INVALID_HANDLE, INVALID_PTX, INVALID_VALUE, NOT_FOUND, NOT_READY, Status, require,
};

const DELAY: Duration = Duration::from_micros(100);

unsafe extern "C" {
    fn simulate_copy(
        table: *const u8,
        run_count: u64,
        tile_count: u64,
        translate: unsafe extern "C" fn(*const c_void, u64, u64) -> *mut u8,
        memory: *const c_void,
    ) -> i32;
}

unsafe extern "C" fn translate(memory: *const c_void, address: u64, length: u64) -> *mut u8 {
    // SAFETY: `simulate_copy` passes back the address space that it was given.
    unsafe { &*memory.cast::<AddressSpace>() }.translate(address, length).unwrap_or_default()
}

enum Work {
    Copy { source: u64, destination: u64, length: u64 },
    Fill { address: u64, value: u8, length: u64 },
    Kernel { table: u64, run_count: u64, tile_count: u64 },
}

impl Work {
    /// `None` is a fault.
    fn run(&self, memory: &AddressSpace) -> Option<()> {
        let any_memory = |address, length| match memory.is_pageable(address) {
            true => Some(address as *mut u8),
            false => memory.translate(address, length),
        };
        // SAFETY: `translate` checks every range that the driver knows; the application vouches for the rest.
        unsafe {
            match *self {
                Self::Copy { source, destination, length } => {
                    any_memory(destination, length)?.copy_from(any_memory(source, length)?, length as usize);
                }
                Self::Fill { address, value, length } => {
                    memory.translate(address, length)?.write_bytes(value, length as usize);
                }
                Self::Kernel { table, run_count, tile_count } => {
                    let (table, memory) = (memory.translate(table, 1)?, std::ptr::from_ref(memory).cast());
                    return (simulate_copy(table, run_count, tile_count, translate, memory) == 1)
                        .then_some(());
                }
            }
        }
        Some(())
    }
}

struct Stream {
    context: u64,
    queued: VecDeque<(Instant, Work)>,
    finished: u64,
}

struct Event {
    context: u64,
    /// A stream, and how much of its work precedes the event.
    after: Option<(u64, u64)>,
}

#[derive(Default)]
pub(crate) struct Streams {
    streams: HashMap<u64, Stream>,
    events: HashMap<u64, Event>,
    /// The context of each loaded module. Its one function has the same handle.
    modules: HashMap<u64, u64>,
    pub(crate) held: bool,
    pub(crate) last_grid: u32,
}

impl Machine {
    /// The default stream has no entry: using it would serialise with the application's work.
    fn stream(&mut self, stream: u64) -> Status<&mut Stream> {
        let context = self.current()?;
        self.streams.streams.get_mut(&stream).filter(|stream| stream.context == context).ok_or(INVALID_HANDLE)
    }

    fn event(&mut self, event: u64) -> Status<&mut Event> {
        let context = self.current()?;
        self.streams.events.get_mut(&event).filter(|event| event.context == context).ok_or(INVALID_HANDLE)
    }

    fn enqueue(&mut self, stream: u64, work: Work) -> Status {
        self.stream(stream)?.queued.push_back((Instant::now() + DELAY, work));
        Ok(())
    }

    fn run_stream(&mut self, handle: u64, blocking: bool) {
        let (held, now) = (self.streams.held, Instant::now());
        let Some(stream) = self.streams.streams.get_mut(&handle) else { return };
        while let Some((due, work)) = stream.queued.front()
            && (blocking || (!held && *due <= now))
        {
            if work.run(&self.memory).is_none() {
                let context = stream.context;
                stream.queued.clear();
                if let Ok(ordinal) = self.ordinal_of(context) {
                    self.devices[ordinal].sticky_error = Some(ILLEGAL_ADDRESS);
                }
                return;
            }
            stream.queued.pop_front();
            stream.finished += 1;
        }
    }

    pub(crate) fn finish_all_streams(&mut self) {
        for stream in self.streams.streams.keys().copied().collect::<Vec<_>>() {
            self.run_stream(stream, true);
        }
    }
}

entry_points! {
    fn cuStreamCreate(machine, handle: Out<u64>, _flags: u32) {
        let (context, id) = (machine.current()?, machine.fresh_id());
        machine.streams.streams.insert(id, Stream { context, queued: VecDeque::new(), finished: 0 });
        handle.set(id)
    }

    fn cuStreamSynchronize(machine, stream: u64) {
        machine.stream(stream)?;
        machine.run_stream(stream, true);
        machine.current().map(drop)
    }

    fn cuStreamDestroy_v2(machine, stream: u64) {
        machine.stream(stream)?;
        machine.run_stream(stream, true);
        machine.streams.streams.remove(&stream);
        Ok(())
    }

    fn cuEventCreate(machine, handle: Out<u64>, _flags: u32) {
        let (context, id) = (machine.current()?, machine.fresh_id());
        machine.streams.events.insert(id, Event { context, after: None });
        handle.set(id)
    }

    fn cuEventRecord(machine, event: u64, handle: u64) {
        let stream = machine.stream(handle)?;
        let position = stream.finished + stream.queued.len() as u64;
        machine.event(event)?.after = Some((handle, position));
        Ok(())
    }

    fn cuEventQuery(machine, event: u64) {
        let Some((stream, position)) = machine.event(event)?.after else { return Ok(()) };
        machine.run_stream(stream, false);
        machine.current()?;
        require(machine.streams.streams.get(&stream).is_none_or(|stream| stream.finished >= position), NOT_READY)
    }

    fn cuEventDestroy_v2(machine, event: u64) {
        machine.event(event)?;
        machine.streams.events.remove(&event);
        Ok(())
    }

    fn cuMemcpyAsync(machine, destination: u64, source: u64, length: u64, stream: u64) {
        for address in [source, destination] {
            let memory = &machine.memory;
            require(memory.is_pageable(address) || memory.translate(address, length).is_some(), INVALID_VALUE)?;
        }
        machine.enqueue(stream, Work::Copy { source, destination, length })
    }

    fn cuMemsetD8Async(machine, address: u64, value: u8, length: u64, stream: u64) {
        machine.memory.translate(address, length).ok_or(INVALID_VALUE)?;
        machine.enqueue(stream, Work::Fill { address, value, length })
    }

    fn cuModuleLoadData(machine, module: Out<u64>, image: *const c_char) {
        let (context, id) = (machine.current()?, machine.fresh_id());
        // SAFETY: PTX is a C string.
        let ptx = unsafe { CStr::from_ptr(image) }.to_string_lossy();
        // Driver 12.0 takes nothing newer than PTX 8.0.
        require(ptx.contains(".version 8.0\n") && ptx.contains(".entry memferry_copy("), INVALID_PTX)?;
        machine.streams.modules.insert(id, context);
        module.set(id)
    }

    fn cuModuleGetFunction(machine, function: Out<u64>, module: u64, name: *const c_char) {
        require(machine.streams.modules.get(&module) == Some(&machine.current()?), INVALID_HANDLE)?;
        // SAFETY: the name is a C string.
        require(unsafe { CStr::from_ptr(name) } == c"memferry_copy", NOT_FOUND)?;
        function.set(module)
    }

    fn cuLaunchKernel(
        machine, function: u64, grid_x: u32, _grid_y: u32, _grid_z: u32, block_x: u32, _block_y: u32, _block_z: u32,
        _shared_bytes: u32, stream: u64, parameters: &[&u64; 3], _extra: *const c_void
    ) {
        require(machine.streams.modules.get(&function) == Some(&machine.current()?), INVALID_HANDLE)?;
        require(grid_x > 0 && (1..=1024).contains(&block_x), INVALID_VALUE)?;
        let [table, run_count, tile_count] = parameters.map(|parameter| *parameter);
        machine.streams.last_grid = grid_x;
        machine.enqueue(stream, Work::Kernel { table, run_count, tile_count })
    }
}
