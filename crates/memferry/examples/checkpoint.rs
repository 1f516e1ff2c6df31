//! Loads a safetensors checkpoint, on the GPU if there is one, and delivers every tensor to a second process
//! in one batch. That process then compares what it holds with the file.
//!
//!     cargo run --release --example checkpoint -- model.safetensors

use std::io::{Read, Write};
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use memferry::{Access, Batch, Buffer, DeviceBuffer, Region, Worker};
use safetensors::SafeTensors;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const RECEIVER: &str = "--receiver";

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let result = match &arguments[..] {
        [path] => send(path.as_ref()),
        [flag, path] if flag == RECEIVER => receive(path.as_ref()),
        _ => Err("usage: checkpoint MODEL.safetensors".into()),
    };
    result
        .inspect_err(|error| eprintln!("checkpoint: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn send(path: &std::path::Path) -> Result<()> {
    let (tensors, worker) = (load(path)?, Worker::new()?);
    let weights = allocate(&worker, tensors.iter().map(|(_, bytes)| bytes.len() as u64))?;
    for (part, (_, bytes)) in tensors.iter().enumerate() {
        weights.write(part, 0, bytes)?;
    }

    // The address and the key are all that the receiver needs. After that, this process only waits.
    let mut receiver =
        Command::new(std::env::current_exe()?).arg(RECEIVER).arg(path).stdin(Stdio::piped()).spawn()?;
    let introduction = [&[worker.address().len() as u8], worker.address(), weights.key()].concat();
    receiver.stdin.take().ok_or("the receiver has no input")?.write_all(&introduction)?;
    if !receiver.wait()?.success() {
        return Err("the receiver failed".into());
    }
    weights.revoke().wait()?;
    Ok(())
}

fn receive(path: &std::path::Path) -> Result<()> {
    let mut introduction = Vec::new();
    std::io::stdin().read_to_end(&mut introduction)?;
    let (&length, rest) = introduction.split_first().ok_or("the sender said nothing")?;
    let (address, key) = rest.split_at_checked(length.into()).ok_or("the sender was cut short")?;

    let worker = Worker::new()?;
    let peer = worker.connect(address)?;
    let theirs = peer.open(key)?;
    let ours = allocate(&worker, theirs.lengths().iter().copied())?;
    let batch = Batch::new().whole(&ours, &theirs);

    let start = Instant::now();
    let done = peer.get(&batch, None).wait()?;
    let (elapsed, tensors) = (start.elapsed(), load(path)?);
    println!(
        "{} tensors, {} bytes, in one batch by {}: {elapsed:.1?} with the first mappings",
        tensors.len(),
        done.length,
        done.path
    );

    for (part, (name, expected)) in tensors.iter().enumerate() {
        let mut actual = vec![0; expected.len()];
        ours.read(part, 0, &mut actual)?;
        if actual != *expected {
            return Err(format!("{name} differs from the file").into());
        }
    }
    println!("every tensor matches the file bit for bit");
    Ok(())
}

/// Each tensor's name and bytes, in the order of the names.
fn load(path: &std::path::Path) -> Result<Vec<(String, Vec<u8>)>> {
    let file = std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    let parsed = SafeTensors::deserialize(&file)
        .map_err(|error| format!("{} is not a safetensors file: {error}", path.display()))?;
    let mut tensors: Vec<_> =
        parsed.iter().map(|(name, tensor)| (name.to_owned(), tensor.data().to_vec())).collect();
    tensors.sort();
    Ok(tensors)
}

/// One buffer for each tensor, all under one key.
fn allocate(worker: &Worker, lengths: impl Iterator<Item = u64>) -> Result<Region<Vec<Box<dyn Buffer>>>> {
    let has_gpu = DeviceBuffer::new(0, 0).is_ok();
    let buffer = |length: u64| -> Result<Box<dyn Buffer>> {
        Ok(if has_gpu {
            Box::new(DeviceBuffer::new(0, length as usize)?)
        } else {
            Box::new(vec![0u8; length as usize])
        })
    };
    Ok(worker.register_all(lengths.map(buffer).collect::<Result<_>>()?, Access::Read)?)
}
