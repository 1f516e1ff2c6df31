//! An open card, and the one descriptor by which all its queues wake their owner.

use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::*;
use crate::library::{Error, Result, Verbs, check, made, verbs};

/// An open card.
pub struct Device {
    pub(crate) verbs: &'static Verbs,
    pub(crate) context: *mut ibv_context,
    pub(crate) channel: *mut ibv_comp_channel,
    /// Grows whenever some queue may have been disarmed.
    pub(crate) events: AtomicU64,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// What a card and one of its ports allow.
#[derive(Clone, Copy)]
pub struct Limits {
    /// Its address on InfiniBand.
    pub lid: u16,
    /// The port's active MTU, as 1 for 256 bytes to 5 for 4096.
    pub mtu: u8,
    /// The bytes of one work request.
    pub max_message: u32,
    /// The work requests of one queue.
    pub max_depth: u32,
    /// The reads that a queue pair can have outstanding, whether it issues or serves them.
    pub max_reads: u8,
}

impl Device {
    /// By its name in sysfs.
    pub fn open(name: &str) -> Result<Arc<Self>> {
        let (verbs, mut count) = (verbs()?, 0);
        // SAFETY: the list has that many devices, which are used only before it is freed.
        let context = unsafe {
            let list = made("list the RDMA devices", (verbs.ibv_get_device_list)(&mut count))?;
            let is_it = |device: &Pointer| {
                CStr::from_ptr((verbs.ibv_get_device_name)(*device)).to_bytes() == name.as_bytes()
            };
            let device = (0..count as usize).map(|index| *list.add(index)).find(is_it);
            let context = device.map(|device| made(&format!("open {name}"), (verbs.ibv_open_device)(device)));
            (verbs.ibv_free_device_list)(list);
            context
        };
        let unknown = || {
            format!(
                "libibverbs cannot use {name}; install its provider, and give a container /dev/infiniband"
            )
        };
        let context = context.ok_or_else(|| Error(unknown()))??;
        let mut device = Self { verbs, context, channel: null_mut(), events: 1.into() };
        // SAFETY: the context is open.
        device.channel =
            made("create a completion channel", unsafe { (verbs.ibv_create_comp_channel)(context) })?;
        let code = rustix::io::ioctl_fionbio(&device, true).err().map_or(0, |errno| errno.raw_os_error());
        check("make a completion channel non-blocking", code).map(|()| Arc::new(device))
    }

    /// Ports count from 1.
    pub fn limits(&self, port: u8) -> Result<Limits> {
        // SAFETY: zero is valid for every field, and each struct has room for what its call writes.
        let (card, port) = unsafe {
            let (mut card, mut attributes): (ibv_device_attr, ibv_port_attr) = std::mem::zeroed();
            check("query a card", (self.verbs.ibv_query_device)(self.context, &mut card))?;
            check("query a port", (self.verbs.ibv_query_port)(self.context, port, &mut attributes))?;
            (card, attributes)
        };
        Ok(Limits {
            lid: port.lid,
            mtu: port.active_mtu as u8,
            max_message: port.max_msg_sz,
            max_depth: card.max_qp_wr,
            max_reads: card.max_qp_rd_atom.min(card.max_qp_init_rd_atom).min(128) as u8,
        })
    }

    /// Empties its descriptor.
    ///
    /// # Safety
    ///
    /// None of its queue pairs may be dropped meanwhile.
    pub unsafe fn take_events(&self) {
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel does not block, and the queue that it names is alive.
        unsafe {
            while (self.verbs.ibv_get_cq_event)(self.channel, &mut queue, &mut context) == 0 {
                (self.verbs.ibv_ack_cq_events)(queue, 1);
                self.events.fetch_add(1, Relaxed);
            }
        }
    }
}

/// It is readable once a queue pair that was armed has a completion.
impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps it open.
        unsafe { BorrowedFd::borrow_raw((*self.channel).fd) }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: all that was made from them has gone.
        unsafe {
            if !self.channel.is_null() {
                (self.verbs.ibv_destroy_comp_channel)(self.channel);
            }
            (self.verbs.ibv_close_device)(self.context);
        }
    }
}
