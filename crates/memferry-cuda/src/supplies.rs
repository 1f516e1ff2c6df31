//! What a [`CopyQueue`](crate::CopyQueue) needs but cannot get without blocking: its stream, the kernel, tables, and after
//! an error the end of the work that it has already launched.

use crate::driver::Handle;
use crate::pinned::PinnedBuffer;
use crate::progress::ProgressWord;
use crate::{Allocation, Allocator, Context, Error, Result};

const MIN_TABLE_SIZE: usize = 256 << 10;

/// Memory for the description of one launch. The kernel searches it, which would be slow across PCIe, so it is written
/// on the host and uploaded.
pub struct Table {
    pub(crate) host: PinnedBuffer,
    pub(crate) device: Allocation,
    /// A launch has used the table since the queue last looked for unused ones.
    pub(crate) was_used: bool,
}

impl Table {
    fn new(context: &'static Context, size: usize) -> Result<Self> {
        let size = size.next_power_of_two().max(MIN_TABLE_SIZE);
        Ok(Self {
            host: PinnedBuffer::zeroed(context, size)?,
            device: Allocation::new(context, Allocator::Plain, size)?,
            was_used: true,
        })
    }

    pub(crate) fn is_large(&self) -> bool {
        self.host.size() > MIN_TABLE_SIZE
    }
}

/// What a queue lacks to go on, and cannot get without a call that may block.
pub struct Need {
    pub(crate) context: &'static Context,
    pub(crate) stream: bool,
    pub(crate) kernel: bool,
    pub(crate) table_size: Option<usize>,
    /// The queue's stream, if its oldest launch has failed.
    pub(crate) stream_to_drain: Option<Handle>,
}

/// As much of a [`Need`] as could be met.
#[derive(Default)]
pub struct Supplies {
    pub(crate) stream: Option<Handle>,
    pub(crate) progress: Option<ProgressWord>,
    pub(crate) table: Option<Table>,
    pub(crate) failure: Option<Error>,
    /// The stream has been waited for.
    pub(crate) is_drained: bool,
}

impl Need {
    pub(crate) fn drain_stream(context: &'static Context, stream: Handle) -> Self {
        Self { context, stream: false, kernel: false, table_size: None, stream_to_drain: Some(stream) }
    }

    /// Creates, loads and allocates what is lacking. Any thread may call this, and it may wait for the GPU.
    pub fn fetch(self) -> Supplies {
        let mut supplies = Supplies::default();
        supplies.failure = self.fetch_into(&mut supplies).err();
        supplies
    }

    fn fetch_into(&self, supplies: &mut Supplies) -> Result<()> {
        if let Some(stream) = self.stream_to_drain {
            supplies.is_drained = true;
            if let Ok(_entered) = self.context.enter() {
                // SAFETY: the context still exists, and a queue that awaits supplies is not dropped.
                let _ = unsafe { self.context.driver.cuStreamSynchronize(stream) };
            }
        }
        if self.stream {
            supplies.stream = Some(self.context.create_stream(&self.context.enter()?)?);
            supplies.progress = Some(ProgressWord::new(self.context)?);
        }
        if self.kernel {
            self.context.load_kernel()?;
        }
        supplies.table = self.table_size.map(|size| Table::new(self.context, size)).transpose()?;
        Ok(())
    }
}
