//! What a [`CopyQueue`](crate::CopyQueue) needs but cannot get without blocking: its stream, the kernel, and tables.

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

/// What a queue's next launch lacks.
pub struct Need {
    pub(crate) context: &'static Context,
    pub(crate) stream: bool,
    pub(crate) kernel: bool,
    pub(crate) table_size: Option<usize>,
}

/// As much of a [`Need`] as could be met.
#[derive(Default)]
pub struct Supplies {
    pub(crate) stream: Option<Handle>,
    pub(crate) progress: Option<ProgressWord>,
    pub(crate) table: Option<Table>,
    pub(crate) failure: Option<Error>,
}

impl Need {
    /// Creates, loads and allocates what is lacking. Any thread may call this, and it may wait for the GPU.
    pub fn fetch(self) -> Supplies {
        let mut supplies = Supplies::default();
        supplies.failure = self.fetch_into(&mut supplies).err();
        supplies
    }

    fn fetch_into(&self, supplies: &mut Supplies) -> Result<()> {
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
