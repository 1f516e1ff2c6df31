//! What is particular to RDMA. The workers of a case pose as two hosts, on simulated NICs except in `soft_roce`.

mod addressing;
mod connecting;
mod ordering;
mod rails;
mod registration;
mod soft_roce;

use std::time::Duration;

use memferry::{Buffer, Endpoint, Path, Region, Worker, WorkerBuilder};
use memferry_testkit::rdma::{self, Card};
use memferry_testkit::{Case, Gpu, Twin, assert_bytes, pattern};

use crate::support::{Kind, POISON, Warnings, allocate_on, contents};

pub(crate) fn cases() -> Vec<Case> {
    let on_host = [addressing::CASES, connecting::CASES, ordering::CASES, rails::CASES, registration::CASES];
    let on_gpu = [ordering::ON_A_GPU, rails::ON_GPUS, registration::ON_A_GPU];
    let case = |gpu, &(name, body): &(&str, fn())| {
        let case = Case::new(gpu, &format!("rdma::{name}"), body).on_simulated_rdma([Card::infiniband(0)]);
        case.env("MEMFERRY_SIM_GPUS", "8").env("LOCAL_RANK", "0")
    };
    let mut cases = soft_roce::cases();
    cases.extend(on_host.into_iter().flatten().map(|it| case(Gpu::Absent, it)));
    cases.extend(on_gpu.into_iter().flatten().map(|it| case(Gpu::Simulated, it)));
    cases.extend(rails::AS_RANK_5.iter().map(|it| case(Gpu::Absent, it).env("LOCAL_RANK", "5")));
    let without_dma_buf = registration::WITHOUT_DMA_BUF.iter();
    cases.extend(without_dma_buf.map(|it| case(Gpu::Simulated, it).env("MEMFERRY_SIM_DMA_BUF", "0")));
    cases
}

/// A worker on the host of this name, which may use the simulated NICs with these indices.
fn host(name: &str, cards: &[u8]) -> WorkerBuilder {
    let devices = cards.iter().fold("lo".to_owned(), |list, card| format!("{list},mlx5_{card}:1"));
    Worker::builder().set("host_id", name).set("net_devices", devices)
}

/// Plugs in this many NICs, and returns their indices.
fn plug(count: u8, card: impl Fn(u8) -> Card) -> Vec<u8> {
    (0..count).inspect(|&index| rdma::plug(card(index))).collect()
}

struct Pair {
    local: Worker,
    remote: Worker,
    peer: Endpoint,
}

impl Pair {
    fn of(local: WorkerBuilder, remote: WorkerBuilder) -> Self {
        let (local, remote) = (local.build().unwrap(), remote.build().unwrap());
        let peer = local.connect(remote.address()).unwrap();
        peer.flush().wait().unwrap();
        Self { local, remote, peer }
    }

    fn on(cards: &[u8]) -> Self {
        Self::of(host("local", cards), host("remote", cards))
    }

    /// Sends a message between new buffers, and checks its bytes.
    fn send(&self, kind: Kind, size: usize) -> Path {
        self.send_between([0, 0], kind, size)
    }

    fn send_between(&self, [from, to]: [i32; 2], kind: Kind, size: usize) -> Path {
        let send = self.peer.send(allocate_on(from, kind, &pattern(1, size)), 1);
        let got = self.remote.recv(allocate_on(to, kind, &vec![POISON; size]), 1).wait().unwrap();
        assert_bytes(&contents(&got.buffer), &pattern(1, size));
        assert_eq!(send.wait().unwrap().path, got.path);
        got.path
    }
}

/// The second process of a case. It opens the region that the first [offers](revoke_while_stopped), and then idles.
fn hold_a_region(twin: &Twin) -> ! {
    let worker = Worker::builder().set("host_id", "local").set("transports", "sm").build().unwrap();
    let owner = worker.connect(twin.recv()).unwrap();
    let opened = owner.open(&twin.recv()).unwrap();
    // A get shows that the owner has seen the region opened. On shared memory, a flush would not.
    owner.get_into(vec![0u8], &opened, None).wait().unwrap();
    twin.meet();
    twin.await_death()
}

/// Takes a region as far as quiesced, and no further: the second process has it open, and is stopped.
fn revoke_while_stopped<B: Buffer>(twin: &Twin, owner: &Worker, region: Region<B>) -> impl Sized + use<B> {
    twin.send(owner.address());
    twin.send(region.key());
    twin.meet();
    twin.stop();
    let revocation = region.revoke();
    assert!(revocation.wait_quiesced(Duration::MAX) && !revocation.peek());
    revocation
}

fn address_of(buffer: &impl Buffer) -> u64 {
    buffer.memory().as_ptr() as u64
}

/// The NIC of each queue pair that read or wrote more than a probe during `work`, in order.
fn carriers_of(work: impl FnOnce()) -> Vec<u8> {
    const PROBE: u64 = 4096;
    let before = rdma::report().queue_pairs;
    work();
    let earlier = before.iter().map(|pair| pair.bytes).chain(std::iter::repeat(0));
    let pairs = rdma::report().queue_pairs.into_iter().zip(earlier);
    let mut cards = Vec::from_iter(
        pairs.filter(|(pair, earlier)| pair.bytes > earlier + PROBE).map(|(pair, _)| pair.card),
    );
    cards.sort_unstable();
    cards
}

#[track_caller]
fn assert_warned(warnings: &Warnings, words: &[&str]) {
    let lines = warnings.lines();
    assert!(lines.iter().any(|line| words.iter().all(|word| line.contains(word))), "{lines:#?}");
}
