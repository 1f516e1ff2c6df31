//! A worker's work on GPUs, which wakes nobody when it ends and so has to be polled.

mod copy_queues;
mod dependencies;
mod fair_copy_queue;

pub(crate) use copy_queues::CopyQueues;
pub(crate) use dependencies::StreamDependencies;
