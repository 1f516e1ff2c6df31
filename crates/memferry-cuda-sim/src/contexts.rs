//! Devices, their primary contexts, and each thread's stack of current contexts.

use std::cell::{Cell, RefCell};

use crate::Out;
use crate::controls::setting;
use crate::machine::Machine;
use crate::status::{INVALID_CONTEXT, INVALID_DEVICE, INVALID_VALUE, NO_DEVICE, Status, require};

const NAME: &[u8] = b"memferry simulated GPU\0";
const MULTIPROCESSOR_COUNT: i32 = 16;

pub(crate) struct Device {
    /// Its number before `CUDA_VISIBLE_DEVICES` applies.
    pub(crate) physical: u64,
    /// Both the handle and the id of its primary context, or 0.
    context: u64,
    retains: u32,
    /// After a fault, everything in the context fails with it.
    pub(crate) sticky_error: Option<i32>,
}

thread_local! {
    static STACK: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) };
    static CAPTURE_MODE: Cell<i32> = const { Cell::new(0) };
}

fn top_of_stack() -> u64 {
    STACK.try_with(|stack| stack.borrow().last().copied()).ok().flatten().unwrap_or(0)
}

impl Machine {
    fn device(&mut self, ordinal: i32) -> Status<&mut Device> {
        self.devices.get_mut(ordinal as usize).ok_or(INVALID_DEVICE)
    }

    pub(crate) fn ordinal_of(&self, context: u64) -> Status<usize> {
        self.devices
            .iter()
            .position(|device| context != 0 && device.context == context)
            .ok_or(INVALID_CONTEXT)
    }

    /// The calling thread's context, if it has one that works.
    pub(crate) fn current(&self) -> Status<u64> {
        let context = top_of_stack();
        self.devices[self.ordinal_of(context)?].sticky_error.map_or(Ok(context), Err)
    }
}

entry_points! {
    fn cuInit(machine, _flags: u32) {
        if machine.devices.is_empty() {
            let count = setting("MEMFERRY_SIM_GPUS", 1);
            let visible: Vec<u64> = match std::env::var("CUDA_VISIBLE_DEVICES") {
                Ok(list) => list.split(',').map_while(|id| id.trim().parse().ok().filter(|id| *id < count)).collect(),
                Err(_) => (0..count).collect(),
            };
            let device = |physical| Device { physical, context: 0, retains: 0, sticky_error: None };
            machine.devices = visible.into_iter().map(device).collect();
        }
        require(!machine.devices.is_empty(), NO_DEVICE)
    }

    fn cuDeviceGetCount(machine, count: Out<i32>) {
        count.set(machine.devices.len() as i32)
    }

    fn cuDeviceGet(machine, device: Out<i32>, ordinal: i32) {
        machine.device(ordinal)?;
        device.set(ordinal)
    }

    fn cuDeviceGetName(machine, name: *mut u8, capacity: i32, device: i32) {
        machine.device(device)?;
        require(capacity >= NAME.len() as i32, INVALID_VALUE)?;
        // SAFETY: the caller's buffer has `capacity` bytes.
        unsafe { name.copy_from(NAME.as_ptr(), NAME.len()) };
        Ok(())
    }

    fn cuDeviceGetUuid_v2(machine, uuid: Out<[u8; 16]>, device: i32) {
        let mut bytes = *b"simulated-gpu-00";
        bytes[15] += machine.device(device)?.physical as u8;
        uuid.set(bytes)
    }

    fn cuDeviceGetAttribute(machine, value: Out<i32>, attribute: i32, device: i32) {
        machine.device(device)?;
        require(attribute == MULTIPROCESSOR_COUNT, INVALID_VALUE)?;
        value.set(100)
    }

    fn cuDevicePrimaryCtxGetState(machine, device: i32, flags: Out<u32>, active: Out<i32>) {
        flags.set(0)?;
        active.set((machine.device(device)?.retains > 0).into())
    }

    fn cuDevicePrimaryCtxRetain(machine, context: Out<u64>, device: i32) {
        let fresh = machine.fresh_id();
        let device = machine.device(device)?;
        if device.retains == 0 {
            (device.context, device.sticky_error) = (fresh, None);
        }
        device.retains += 1;
        context.set(device.context)
    }

    fn cuDevicePrimaryCtxRelease_v2(machine, device: i32) {
        let device = machine.device(device)?;
        device.retains = device.retains.checked_sub(1).ok_or(INVALID_CONTEXT)?;
        if device.retains == 0 {
            device.context = 0;
        }
        Ok(())
    }

    fn cuCtxGetCurrent(_, context: Out<u64>) {
        context.set(top_of_stack())
    }

    fn cuCtxPushCurrent_v2(machine, context: u64) {
        machine.ordinal_of(context)?;
        STACK.try_with(|stack| stack.borrow_mut().push(context)).or(Err(INVALID_CONTEXT))
    }

    fn cuCtxPopCurrent_v2(_, context: Out<u64>) {
        context.set(STACK.try_with(|stack| stack.borrow_mut().pop()).ok().flatten().ok_or(INVALID_CONTEXT)?)
    }

    fn cuCtxGetDevice(machine, device: Out<i32>) {
        device.set(machine.ordinal_of(top_of_stack())? as i32)
    }

    fn cuCtxGetId(machine, context: u64, id: Out<u64>) {
        machine.ordinal_of(context)?;
        id.set(context)
    }

    fn cuThreadExchangeStreamCaptureMode(_, mode: &mut i32) {
        *mode = CAPTURE_MODE.replace(*mode);
        Ok(())
    }
}
