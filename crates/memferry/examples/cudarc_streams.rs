//! Sends and receives `cudarc` buffers in the order of `cudarc`'s own streams. Neither process waits on the host
//! between its own GPU work and the transfer.
//!
//!     cargo run --release --example cudarc_streams

use std::io::{Read, Write};
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};
use memferry::{Filter, Memory, RawBuffer, Worker};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const SENDER: &str = "--sender";
const COUNT: usize = 1 << 20;
const TAG: u64 = 1;

fn main() -> ExitCode {
    let is_sender = std::env::args().nth(1).is_some_and(|argument| argument == SENDER);
    let result = new_stream().and_then(|stream| if is_sender { send(&stream) } else { receive(&stream) });
    result
        .inspect_err(|error| eprintln!("cudarc_streams: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn send(stream: &Arc<CudaStream>) -> Result<()> {
    let (worker, mut address) = (Worker::new()?, Vec::new());
    std::io::stdin().read_to_end(&mut address)?;
    let (peer, input) = (worker.connect(&address)?, stream.clone_htod(&values())?);

    // This copy stands for a kernel. It is only queued, and the send starts when it has run.
    let output = stream.clone_dtod(&input)?;
    // SAFETY: the stream and the buffer outlive the request, and the stream's work on the buffer comes before it.
    let (order, buffer) = unsafe { (order_of(stream), borrow(&output, stream)) };
    peer.after(order).send(buffer, TAG).wait()?;
    Ok(())
}

fn receive(stream: &Arc<CudaStream>) -> Result<()> {
    let worker = Worker::new()?;
    let mut sender = Command::new(std::env::current_exe()?).arg(SENDER).stdin(Stdio::piped()).spawn()?;
    sender.stdin.take().ok_or("the sender has no input")?.write_all(worker.address())?;

    // Zeroing is queued too, and must not overwrite the message.
    let (input, mut output) = (stream.alloc_zeros::<f32>(COUNT)?, stream.alloc_zeros::<f32>(COUNT)?);
    // SAFETY: the stream and the buffer outlive the request, which the stream's work comes before or waits for.
    let (order, buffer) = unsafe { (order_of(stream), borrow(&input, stream)) };
    let request = worker.recv(buffer, Filter::tag(TAG).after(order));
    order.wait_for(&request, Duration::from_secs(30))?;
    stream.memcpy_dtod(&input, &mut output)?;

    // A failure lets the stream go on as well, so only the request says whether the output is good.
    if !sender.wait()?.success() {
        request.cancel();
    }
    let path = request.wait()?.path;
    let result = stream.clone_dtoh(&output)?;
    stream.synchronize()?;
    if result != values() {
        return Err("the values differ".into());
    }
    println!("{COUNT} values arrived in stream order, by {path}");
    Ok(())
}

fn values() -> Vec<f32> {
    (0..COUNT).map(|index| index as f32).collect()
}

fn new_stream() -> Result<Arc<CudaStream>> {
    // SAFETY: loading a CUDA driver runs only its own constructors.
    if !unsafe { cudarc::driver::sys::is_culib_present() } {
        return Err("this example needs a CUDA driver".into());
    }
    Ok(CudaContext::new(0)?.new_stream()?)
}

/// # Safety
///
/// The stream must outlive every use of the result.
unsafe fn order_of(stream: &CudaStream) -> memferry::CudaStream {
    // SAFETY: the caller keeps the stream.
    unsafe { memferry::CudaStream::from_raw(stream.cu_stream().cast()) }
}

/// # Safety
///
/// The slice must outlive the request that is given the result, and all other work on it be ordered against that.
unsafe fn borrow<T>(slice: &CudaSlice<T>, stream: &CudaStream) -> RawBuffer {
    let (address, _) = slice.device_ptr(stream);
    // SAFETY: the caller keeps the slice, and orders the work.
    unsafe { RawBuffer::new(Memory::new(address as *const u8, slice.num_bytes())) }
}
