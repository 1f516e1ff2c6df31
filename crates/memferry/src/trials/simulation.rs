//! Runs three workers under a seeded scheduler, which delays them at random and kills one, and checks every result
//! against what was asked of them.

use std::collections::BTreeMap;
use std::mem::take;

use fastrand::Rng;

use super::model::{self, Fate, Posted, Sent};
use super::rig::{Rig, Wiring};
use crate::{
    Access, Atomic, Buffer, Done, ErrorKind, Fetched, Filter, Outcome, Received, Region, RemoteRegion,
    Request, SharedBuffer,
};

const WORKERS: usize = 3;
const ACTIONS: u64 = 400;
const SIZES: [usize; 5] = [8, 8, 900, 40_000, 150_000];
const LARGEST: usize = 150_000;
/// A region has a counter, then a slot of known bytes, and then this many slots that are each put into once.
const SLOTS: u64 = 12;

type Any = Box<dyn Buffer>;

/// A payload that starts with its id, and continues with bytes seeded by that id.
fn payload(id: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    Rng::with_seed(id).fill(&mut bytes);
    bytes[..8].copy_from_slice(&id.to_le_bytes());
    bytes
}

fn id_in(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(*bytes.first_chunk().unwrap())
}

fn bytes_of(buffer: &Any) -> &[u8] {
    // SAFETY: it is host memory, which no request holds any more.
    unsafe { std::slice::from_raw_parts(buffer.memory().as_ptr(), buffer.memory().len()) }
}

fn offset_of(slot: u64) -> u64 {
    8 + slot * LARGEST as u64
}

/// What one worker has asked of its connection to another.
struct Traffic {
    region: Region<Any>,
    /// The region that the other worker registered for this one.
    theirs: RemoteRegion,
    sends: Vec<(Sent, Request<Done<Any>>)>,
    written: Vec<u8>,
    writes: Vec<Request<Done<Any>>>,
    reads: Vec<Request<Done<Any>>>,
    /// Each put carries a notification with its slot and length.
    puts: Vec<Request<Done<Any>>>,
    gets: Vec<Request<Done<Any>>>,
    atomics: Vec<Request<Fetched<u64>>>,
    /// The slots of the other's puts that have been announced here.
    notified: Vec<u64>,
}

struct Receive {
    at: usize,
    from: Option<usize>,
    posted: Posted,
    request: Request<Received<Any>>,
}

struct Run {
    rig: Rig,
    wiring: Wiring,
    rng: Rng,
    dead: Option<usize>,
    traffic: BTreeMap<(usize, usize), Traffic>,
    receives: Vec<Receive>,
}

fn buffer(rng: &mut Rng, bytes: &[u8]) -> Any {
    if rng.u32(..4) > 0 {
        return Box::new(bytes.to_vec());
    }
    let mut shared = SharedBuffer::new(bytes.len()).unwrap();
    shared.copy_from_slice(bytes);
    Box::new(shared)
}

impl Run {
    fn new(seed: u64, wiring: Wiring) -> Self {
        let (rig, mut rng) = (Rig::new(WORKERS, wiring), Rng::with_seed(seed));
        let pairs = (0..WORKERS).flat_map(|a| (0..WORKERS).map(move |b| (a, b))).filter(|(a, b)| a != b);
        let mut contents = [&[0; 8][..], &payload(0, LARGEST)].concat();
        contents.resize(offset_of(1 + SLOTS) as usize, 0);
        let mut register =
            |owner: usize| rig.workers[owner].register(buffer(&mut rng, &contents), Access::ReadWrite);
        let regions: BTreeMap<_, _> = pairs.map(|pair| (pair, register(pair.0).unwrap())).collect();
        let opened: Vec<_> =
            regions.keys().map(|&(a, b)| rig.endpoint(a, b).open(regions[&(b, a)].key()).unwrap()).collect();
        let traffic = regions.into_iter().zip(opened).map(|((pair, region), theirs)| {
            let (sends, written, writes, reads, puts, gets, atomics, notified) = Default::default();
            (pair, Traffic { region, theirs, sends, written, writes, reads, puts, gets, atomics, notified })
        });
        Self { traffic: traffic.collect(), rig, wiring, rng, dead: None, receives: Vec::new() }
    }

    fn act(&mut self, id: u64, at: usize) {
        let (rng, other) = (&mut self.rng, (at + 1 + id as usize % 2) % WORKERS);
        let (traffic, peer) = (self.traffic.get_mut(&(at, other)).unwrap(), self.rig.endpoint(at, other));
        let (length, tag) = (SIZES[rng.usize(..SIZES.len())], rng.u64(..4));
        let bytes = payload(id, length);
        match rng.u32(..20) {
            0..6 => {
                let (is_synchronous, buffer) = (rng.u32(..6) == 0, buffer(rng, &bytes));
                let request =
                    if is_synchronous { peer.send_sync(buffer, tag) } else { peer.send(buffer, tag) };
                traffic.sends.push((Sent { id, tag, is_synchronous, fate: Fate::Pending }, request));
            }
            6..11 => {
                let (mask, from) = (rng.u64(..4), rng.bool().then_some(other));
                let filter = Filter::tag(tag).mask(mask);
                let filter = from.map_or(filter, |_| filter.peer(peer));
                let request = self.rig.workers[at].recv(buffer(rng, &[0; LARGEST]), filter);
                self.receives.push(Receive { at, from, posted: Posted { tag, mask, took: None }, request });
            }
            11 => {
                traffic.writes.push(peer.write(buffer(rng, &bytes)));
                traffic.written.extend(bytes);
            }
            12 => traffic.reads.push(peer.read(buffer(rng, &bytes))),
            13 if (traffic.puts.len() as u64) < SLOTS => {
                let slot = 1 + traffic.puts.len() as u64;
                let to = traffic.theirs.view().offset(offset_of(slot));
                let note = [slot, length as u64].map(u64::to_le_bytes);
                traffic.puts.push(peer.put_from(
                    buffer(rng, &payload(slot, length)),
                    to,
                    Some(note.as_flattened()),
                ));
            }
            14 => {
                traffic.gets.push(peer.get_into(buffer(rng, &bytes), traffic.theirs.view().offset(8), None))
            }
            15 => traffic.atomics.push(peer.atomic(&traffic.theirs, Atomic::Add(1u64))),
            16 => peer.fence().unwrap(),
            17 => {
                if let Some(receive) = rng.choice(&self.receives).filter(|receive| receive.at == at) {
                    receive.request.cancel();
                }
            }
            18 => {
                let latest = match rng.u32(..4) {
                    0 => traffic.sends.last().map(|(_, request)| request),
                    1 => traffic.reads.last(),
                    2 => traffic.puts.last(),
                    _ => traffic.gets.last(),
                };
                if let Some(request) = latest {
                    request.cancel();
                }
            }
            _ => self.take_notifications(at),
        }
    }

    /// Takes a worker's notifications, and checks that the data of each has already landed.
    fn take_notifications(&mut self, at: usize) {
        for notification in self.rig.workers[at].notifications() {
            let from = self.index_of(at, &notification.peer);
            let [slot, length] = [0, 8].map(|at| id_in(&notification.bytes[at..]));
            let traffic = self.traffic.get_mut(&(at, from)).unwrap();
            let mut landed = vec![0; length as usize];
            traffic.region.read(0, offset_of(slot), &mut landed).unwrap();
            assert!(landed == payload(slot, length as usize), "a notification overtook its data");
            traffic.notified.push(slot);
        }
    }

    fn index_of(&self, at: usize, peer: &crate::Endpoint) -> usize {
        self.rig.endpoints[at].iter().position(|endpoint| endpoint.as_ref() == Some(peer)).unwrap()
    }

    fn play(&mut self) {
        let (death, mut delayed) = (self.rng.u64(..2 * ACTIONS), 0);
        for id in 1..ACTIONS {
            if self.rng.u32(..30) == 0 {
                delayed = self.rng.usize(..=WORKERS);
            }
            let at = self.rng.usize(..WORKERS);
            if id == death {
                self.rig.runtimes[at].with(|engine| engine.die());
                self.dead = Some(at);
            } else if Some(at) != self.dead {
                self.act(id, at);
            }
            for _ in 0..self.rng.u32(..4) {
                let next = self.rng.usize(..WORKERS);
                if next != delayed && Some(next) != self.dead {
                    self.rig.step(next);
                }
            }
        }
        self.settle();
    }

    fn living(&self) -> Vec<usize> {
        (0..WORKERS).filter(|&worker| Some(worker) != self.dead).collect()
    }

    fn settle(&mut self) {
        let mut quiet_rounds = 0;
        while quiet_rounds < 3 {
            let is_busy = self.living().into_iter().filter(|&worker| self.rig.step(worker)).count() > 0;
            self.living().into_iter().for_each(|worker| self.take_notifications(worker));
            let is_in_flight =
                |&worker: &usize| self.rig.runtimes[worker].with(|engine| engine.has_bytes_in_flight());
            quiet_rounds =
                if is_busy || self.living().iter().any(is_in_flight) { 0 } else { quiet_rounds + 1 };
        }
    }

    /// The result of a finished request, or `None` if it was cancelled or its peer died.
    fn result_of<T: Outcome>(&self, other: usize, request: Request<T>) -> Option<T> {
        assert!(request.peek(), "a request hangs");
        let is_expected =
            |kind| kind == ErrorKind::Cancelled || (kind == ErrorKind::PeerLost && self.dead == Some(other));
        request.wait().inspect_err(|failure| assert!(is_expected(failure.kind()), "{failure}")).ok()
    }

    fn check_messages(&mut self) {
        let mut taken: BTreeMap<_, Vec<Posted>> = BTreeMap::new();
        let mut still_posted = Vec::new();
        for Receive { at, from, posted, request } in take(&mut self.receives) {
            if Some(at) == self.dead {
                continue;
            } else if !request.peek() {
                assert!(from.is_none() || from != self.dead, "a receive waits for the dead");
                let senders = (0..WORKERS).filter(|&sender| from.is_none_or(|from| from == sender));
                senders.for_each(|sender| taken.entry((sender, at)).or_default().push(posted));
                still_posted.push(request);
            } else if let Some(got) = self.result_of(from.or(self.dead).unwrap_or(at), request) {
                let bytes = &bytes_of(&got.buffer)[..got.length as usize];
                assert!(bytes == payload(id_in(bytes), bytes.len()), "a message is damaged");
                let took = Posted { took: Some(id_in(bytes)), ..posted };
                taken.entry((self.index_of(at, &got.peer), at)).or_default().push(took);
            }
        }
        for (&(from, to), traffic) in self.traffic.iter_mut().filter(|((_, to), _)| Some(*to) != self.dead) {
            let (is_dead, mut still_sending) = (Some(from) == self.dead, Vec::new());
            let sent = take(&mut traffic.sends).into_iter().map(|(sent, request)| {
                let fate = match request.peek() {
                    false => {
                        still_sending.push(request);
                        if is_dead { Fate::Unknown } else { Fate::Pending }
                    }
                    true => match request.wait() {
                        // Over TCP, a sent message may still have been in the dead sender's buffer.
                        Ok(_) if is_dead && self.wiring == Wiring::Tcp => Fate::Unknown,
                        Ok(_) => Fate::Sent,
                        Err(failure) if failure.kind() == ErrorKind::Cancelled => Fate::Withdrawn,
                        Err(failure) => panic!("{failure}"),
                    },
                };
                Sent { fate, ..sent }
            });
            let left = model::replay(sent.collect(), &taken.remove(&(from, to)).unwrap_or_default()).unwrap();
            let filter = Filter::any().peer(self.rig.endpoint(to, from));
            let waiting: Vec<_> = std::iter::from_fn(|| self.rig.workers[to].claim(filter))
                .map(|it| it.envelope().tag)
                .collect();
            let mut waiting = waiting.into_iter();
            let mut expected = left.iter().filter(|sent| sent.fate != Fate::Unknown);
            assert!(expected.all(|sent| waiting.any(|tag| tag == sent.tag)), "a message was lost");
            assert!(is_dead || waiting.next().is_none(), "a message came from nowhere");
        }
    }

    fn check_stream_and_rma(&mut self, (at, other): (usize, usize)) {
        let traffic = self.traffic.get_mut(&(at, other)).unwrap();
        let (sends, writes, reads) =
            (take(&mut traffic.sends), take(&mut traffic.writes), take(&mut traffic.reads));
        let (puts, gets, atomics) =
            (take(&mut traffic.puts), take(&mut traffic.gets), take(&mut traffic.atomics));
        let (remote, is_dead) = (&self.traffic[&(other, at)], self.dead == Some(other));
        assert!(sends.iter().all(|(_, request)| request.peek()), "a send waits for the dead");
        writes.into_iter().for_each(|write| drop(self.result_of(other, write)));

        let (mut read, mut wants_more) = (Vec::new(), false);
        for request in reads {
            wants_more |= !request.peek();
            if let Some(done) = (request.peek() || is_dead).then(|| self.result_of(other, request)).flatten()
            {
                read.extend(&bytes_of(&done.buffer)[..done.length as usize]);
            }
        }
        assert!(
            remote.written.starts_with(&read) && (!wants_more || read == remote.written),
            "the stream differs"
        );

        for got in gets.into_iter().filter_map(|get| self.result_of(other, get)) {
            assert!(bytes_of(&got.buffer) == payload(0, got.length as usize), "a get is damaged");
        }
        let landed: Vec<_> =
            (1..).zip(puts).filter_map(|(slot, put)| self.result_of(other, put).map(|_| slot)).collect();
        let mut seen: Vec<_> =
            atomics.into_iter().filter_map(|it| Some(self.result_of(other, it)?.previous)).collect();
        let (mut notified, mut counter) = (remote.notified.clone(), [0; 8]);
        [&mut seen, &mut notified].into_iter().for_each(|numbers| numbers.sort_unstable());
        remote.region.read(0, 0, &mut counter).unwrap();
        assert!(is_dead || (notified == landed && seen.into_iter().eq(0..u64::from_le_bytes(counter))));
    }
}

fn simulate(wiring: Wiring) {
    for seed in 0..seeds() {
        let outcome = std::panic::catch_unwind(|| {
            let mut run = Run::new(seed, wiring);
            run.play();
            run.check_messages();
            let pairs: Vec<_> = run.traffic.keys().copied().filter(|(at, _)| Some(*at) != run.dead).collect();
            pairs.into_iter().for_each(|pair| run.check_stream_and_rma(pair));
            run.rig.shut_down();
        });
        assert!(outcome.is_ok(), "seed {seed}");
    }
}

/// `MEMFERRY_TEST_SEEDS` asks for a longer run.
fn seeds() -> u64 {
    std::env::var("MEMFERRY_TEST_SEEDS").map_or(60, |seeds| seeds.parse().unwrap())
}

#[test]
fn with_direct_copies() {
    simulate(Wiring::Direct);
}

#[test]
fn with_staged_copies() {
    simulate(Wiring::Staged);
}

#[test]
fn over_tcp() {
    simulate(Wiring::Tcp);
}
