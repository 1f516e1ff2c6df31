//! Datatypes. What is not contiguous is packed into, or unpacked from, one buffer on the host.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use memferry::{Access, Buffer, Memory};

use crate::abi::*;
use crate::ffi::{Handle, Out, quietly, status_of};
use crate::memory::{Lent, Region, memory_type_at};
use crate::status::{Result, Status};

pub(crate) const BYTES: u64 = 1 << UCP_DATATYPE_SHIFT | UCP_DATATYPE_CONTIG;

/// Host memory of ours. Even an empty one has an address of its own.
pub(crate) struct Scratch {
    start: NonNull<u8>,
    length: usize,
    layout: Layout,
}

// SAFETY: it owns its bytes.
unsafe impl Send for Scratch {}

impl Scratch {
    pub(crate) const ALIGNMENT: usize = 16;

    pub(crate) fn new(length: usize, alignment: usize) -> Result<Self> {
        let layout = Layout::from_size_align(length.max(1), alignment).ok();
        // SAFETY: the layout is not empty.
        let start = layout.and_then(|layout| NonNull::new(unsafe { alloc::alloc(layout) }));
        let no_memory = || Status::because(UCS_ERR_NO_MEMORY, format_args!("cannot allocate {length} bytes"));
        start.zip(layout).map(|(start, layout)| Self { start, length, layout }).ok_or_else(no_memory)
    }

    pub(crate) fn pointer(&self) -> *mut u8 {
        self.start.as_ptr()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it so.
        unsafe { alloc::dealloc(self.pointer(), self.layout) };
    }
}

// SAFETY: the bytes stay in place until it is dropped, and it lends no references to them.
unsafe impl Buffer for Scratch {
    fn memory(&self) -> Memory {
        Memory::host(self.pointer(), self.length)
    }

    fn memory_mut(&mut self) -> Option<Memory> {
        Some(self.memory())
    }
}

/// What the core moves.
pub(crate) enum Data {
    Programs(Memory),
    Packed(Scratch),
}

// SAFETY: it is ours, or UCP's contract has the program keep it until the operation has ended.
unsafe impl Buffer for Data {
    #[inline]
    fn memory(&self) -> Memory {
        match self {
            Self::Programs(memory) => *memory,
            Self::Packed(scratch) => scratch.memory(),
        }
    }

    #[inline]
    fn memory_mut(&mut self) -> Option<Memory> {
        Some(self.memory())
    }
}

/// Its address, with the class in the low bits, is the datatype.
#[repr(align(8))]
struct Generic {
    callbacks: ucp_generic_dt_ops_t,
    context: Pointer,
}

/// A pack or an unpack that has begun. It may outlive its datatype.
pub(crate) struct Conversion {
    callbacks: ucp_generic_dt_ops_t,
    state: Pointer,
    size: usize,
}

impl Conversion {
    fn pack(&self) -> Result<Scratch> {
        let (scratch, mut done) = (Scratch::new(self.size, Scratch::ALIGNMENT)?, 0);
        while done < self.size {
            let (to, room) = (scratch.pointer().wrapping_add(done), self.size - done);
            // SAFETY: the state is a pack's, and there is that much room.
            match unsafe { (self.callbacks.pack)(self.state, done, to, room) } {
                packed if packed == 0 || packed > room => {
                    let size = self.size;
                    return Err(Status::invalid(format_args!(
                        "a datatype packed {packed} bytes at {done} of its {size}"
                    )));
                }
                packed => done += packed,
            }
        }
        Ok(scratch)
    }
}

impl Drop for Conversion {
    fn drop(&mut self) {
        // SAFETY: the state is live, and is not used again.
        unsafe { (self.callbacks.finish)(self.state) };
    }
}

/// Where the program has its bytes, or wants them.
pub(crate) enum Spread {
    Contiguous(Memory),
    Scattered(Vec<Memory>),
    Generic(Box<Conversion>),
}

/// Items of a datatype, in the program's memory.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    address: Pointer,
    count: usize,
    datatype: u64,
    is_host: bool,
}

impl Place {
    /// # Safety
    ///
    /// The arguments must describe memory that stays valid while this, or what it gives, is used.
    #[inline]
    pub(crate) unsafe fn new(address: Pointer, count: usize, datatype: u64, is_host: bool) -> Self {
        Self { address, count, datatype, is_host }
    }

    /// In bytes. Only contiguous items have one.
    #[inline]
    pub(crate) fn item_size(&self) -> Option<u64> {
        (self.datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG)
            .then_some(self.datatype >> UCP_DATATYPE_SHIFT)
    }

    #[inline]
    fn memory(&self, address: Pointer, length: usize) -> Memory {
        (if self.is_host { Memory::host } else { Memory::new })(address.cast(), length)
    }

    /// An overflow leaves a length that the core refuses.
    #[inline]
    pub(crate) fn contiguous(&self) -> Option<Memory> {
        self.item_size().map(|size| self.memory(self.address, self.count.saturating_mul(size as usize)))
    }

    fn spread(&self, packs: bool) -> Result<Spread> {
        match self.datatype & UCP_DATATYPE_CLASS_MASK {
            _ if let Some(memory) = self.contiguous() => Ok(Spread::Contiguous(memory)),
            UCP_DATATYPE_IOV => {
                // SAFETY: the buffer is a list of that many.
                let entries = (0..self.count)
                    .map(|index| unsafe { self.address.cast::<ucp_dt_iov_t>().add(index).read() });
                let entries = entries.filter(|entry| entry.length > 0);
                let pieces: Vec<_> = entries.map(|entry| self.memory(entry.buffer, entry.length)).collect();
                Ok(if let [only] = pieces[..] { Spread::Contiguous(only) } else { Spread::Scattered(pieces) })
            }
            UCP_DATATYPE_GENERIC => {
                // SAFETY: `ucp_dt_create_generic` made the datatype, and its callbacks take these arguments.
                let conversion = unsafe {
                    let Generic { callbacks, context } = *generic(self.datatype);
                    let start = if packs { callbacks.start_pack } else { callbacks.start_unpack };
                    let state = start(context, self.address, self.count);
                    Conversion { callbacks, state, size: (callbacks.packed_size)(state) }
                };
                Ok(Spread::Generic(Box::new(conversion)))
            }
            _ => Err(Status::invalid(format_args!(
                "this operation does not take the datatype {:#x}",
                self.datatype
            ))),
        }
    }

    #[inline]
    pub(crate) fn source(&self, core: &memferry::Worker) -> Result<Data> {
        self.contiguous().map_or_else(|| self.spread(true)?.pack(core), |memory| Ok(Data::Programs(memory)))
    }

    #[inline]
    pub(crate) fn destination(&self) -> Result<Spread> {
        self.contiguous().map_or_else(|| self.spread(false), |memory| Ok(Spread::Contiguous(memory)))
    }
}

impl Spread {
    pub(crate) fn size(&self) -> usize {
        match self {
            Self::Contiguous(memory) => memory.len(),
            Self::Scattered(pieces) => pieces.iter().fold(0, |size, piece| size.saturating_add(piece.len())),
            Self::Generic(conversion) => conversion.size,
        }
    }

    fn pack(&self, core: &memferry::Worker) -> Result<Data> {
        let pieces = match self {
            Self::Contiguous(memory) => return Ok(Data::Programs(*memory)),
            Self::Generic(conversion) => return conversion.pack().map(Data::Packed),
            Self::Scattered(pieces) => pieces,
        };
        let (scratch, mut done) = (Scratch::new(self.size(), Scratch::ALIGNMENT)?, 0);
        for &piece in pieces {
            // SAFETY: the scratch has room for all pieces, and the program's are readable.
            unsafe {
                let to = scratch.pointer().add(done);
                match on_gpu(core, piece)? {
                    None => piece.as_ptr().copy_to(to, piece.len()),
                    Some(region) => {
                        to.write_bytes(0, piece.len());
                        region.read(0, 0, std::slice::from_raw_parts_mut(to, piece.len()))?
                    }
                }
            }
            done += piece.len();
        }
        Ok(Data::Packed(scratch))
    }

    /// What the core receives into. `settle` follows.
    #[inline]
    pub(crate) fn buffer(&self) -> Result<Data> {
        match self {
            Self::Contiguous(memory) => Ok(Data::Programs(*memory)),
            _ => Scratch::new(self.size(), Scratch::ALIGNMENT).map(Data::Packed),
        }
    }

    /// The core has received this many bytes.
    #[inline]
    pub(crate) fn settle(&self, core: &memferry::Worker, data: &Data, length: u64) -> Result<()> {
        let Data::Packed(scratch) = data else { return Ok(()) };
        // SAFETY: it has written that many.
        self.fill(core, unsafe { std::slice::from_raw_parts(scratch.pointer(), length as usize) })
    }

    pub(crate) fn fill(&self, core: &memferry::Worker, mut bytes: &[u8]) -> Result<()> {
        let pieces = match self {
            _ if bytes.len() > self.size() => return Err(Status(UCS_ERR_MESSAGE_TRUNCATED)),
            _ if bytes.is_empty() => return Ok(()),
            Self::Generic(conversion) => {
                // SAFETY: the state is an unpack's, which takes that many bytes.
                let status = unsafe {
                    (conversion.callbacks.unpack)(conversion.state, 0, bytes.as_ptr(), bytes.len())
                };
                return Status(status).into_result();
            }
            Self::Contiguous(memory) => std::slice::from_ref(memory),
            Self::Scattered(pieces) => pieces,
        };
        for &piece in pieces {
            let part = bytes.split_off(..piece.len().min(bytes.len())).unwrap_or_default();
            match on_gpu(core, piece)? {
                // SAFETY: the piece is writable, and at least that long.
                None => unsafe { part.as_ptr().copy_to(piece.as_ptr().cast_mut(), part.len()) },
                Some(region) => region.write(0, 0, part)?,
            }
        }
        Ok(())
    }
}

/// A region through which to copy, unless the processor can.
fn on_gpu(core: &memferry::Worker, piece: Memory) -> Result<Option<Region>> {
    if piece.as_ptr().is_null() {
        return Err(Status::because(UCS_ERR_INVALID_ADDR, "a buffer's pointer is null"));
    } else if memory_type_at(piece.as_ptr())? == UCS_MEMORY_TYPE_HOST {
        return Ok(None);
    }
    static WARNED: std::sync::Once = std::sync::Once::new();
    WARNED.call_once(|| {
        log!(Warn, "slow path: GPU memory in an IOV, or under an eager active message, goes through the host; use a contiguous buffer, without UCP_AM_SEND_FLAG_EAGER")
    });
    Ok(Some(core.register(Lent::by_the_program(piece), Access::Read)?))
}

/// # Safety
///
/// The datatype must be a generic one that has not been destroyed.
unsafe fn generic(datatype: u64) -> Handle<Generic> {
    // SAFETY: the caller vouches for it.
    unsafe { Handle::at((datatype & !UCP_DATATYPE_CLASS_MASK) as _) }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_create_generic(
    callbacks: Handle<ucp_generic_dt_ops_t>,
    context: Pointer,
    out: Out<u64>,
) -> Status {
    status_of(|| {
        out.set(
            Handle::boxed(Generic { callbacks: *callbacks, context }).pointer() as u64 | UCP_DATATYPE_GENERIC,
        );
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_destroy(datatype: u64) {
    if datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC {
        // SAFETY: the program gives back what `ucp_dt_create_generic` gave it.
        quietly(|| drop(unsafe { generic(datatype).into_box() }));
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_query(datatype: u64, attributes: Fields<ucp_datatype_attr_t>) -> Status {
    status_of(|| {
        let (buffer, count) = (attributes.buffer().get(), attributes.count().get().unwrap_or(1));
        // SAFETY: the program describes its items, and has a buffer unless their size needs none.
        let place = unsafe { Place::new(buffer.unwrap_or_default(), count, datatype, false) };
        if attributes.packed_size().is_selected() {
            buffer
                .map(drop)
                .or(place.item_size().map(drop))
                .ok_or_else(|| Status::invalid("this datatype's size needs a buffer"))?;
            attributes.packed_size().set(place.spread(true)?.size());
        }
        Ok(())
    })
}
