//! Checks the ring, and its sleeping and waking, under loom. A lost wake-up is a deadlock, which loom reports.

use std::sync::Arc;
use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::sync::{Condvar, Mutex};

use super::{Control, LINE, Reader, Storage, Wake, Word, Writer, record_size, stamp};

const LINES: usize = 8;
/// Payload lengths that make a record of one line, and of two.
const SHORT: usize = 8;
const LONG: usize = 100;

impl Word for AtomicU64 {
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }

    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.swap(value, order)
    }
}

#[derive(Default)]
struct Line {
    header: [AtomicU64; 2],
    /// The position of the record that last wrote here. loom reports any race on it.
    payload: UnsafeCell<u64>,
}

#[derive(Default)]
struct Small {
    control: Control<AtomicU64>,
    /// The extra line is the spare room after the ring's end.
    lines: [Line; LINES + 1],
}

// SAFETY: loom runs one thread at a time, and checks every access to the cells.
unsafe impl Sync for Small {}

impl Small {
    fn lines_of(&self, position: u64, length: usize) -> &[Line] {
        &self.lines[(position / LINE) as usize % LINES..][..(record_size(length) / LINE) as usize]
    }
}

impl Storage for Arc<Small> {
    type Word = AtomicU64;
    const CAPACITY: u64 = LINES as u64 * LINE;

    fn control(&self) -> &Control<AtomicU64> {
        &self.control
    }

    fn header(&self, position: u64) -> &[AtomicU64; 2] {
        &self.lines_of(position, 0)[0].header
    }

    /// Writes the worst possible payload: wherever it covers a header, it looks like a valid header of the next lap.
    unsafe fn write_payload(&self, position: u64, _: *const u8, length: usize) {
        for (index, line) in (0..).zip(self.lines_of(position, length)) {
            // SAFETY: loom checks the access.
            line.payload.with_mut(|payload| unsafe { *payload = position });
            if index > 0 {
                line.header[0].store(
                    u64::from(stamp(position + index * LINE + Self::CAPACITY)) << 32 | 9 << 24,
                    Relaxed,
                );
            }
        }
    }

    fn fence() {
        loom::sync::atomic::fence(SeqCst);
    }
}

#[derive(Default)]
struct Doorbell(Mutex<bool>, Condvar);

/// One end of a link, which uses its two rings as `ShmLink` does.
struct End {
    writer: Writer<Arc<Small>>,
    reader: Reader<Arc<Small>>,
    ours: Arc<Doorbell>,
    theirs: Arc<Doorbell>,
}

impl End {
    fn pair() -> [Self; 2] {
        let (rings, bells): ([Arc<Small>; 2], [Arc<Doorbell>; 2]) = Default::default();
        [(0, 1), (1, 0)].map(|(own, other)| Self {
            writer: Writer::new(rings[own].clone()),
            reader: Reader::new(rings[other].clone()),
            ours: bells[own].clone(),
            theirs: bells[other].clone(),
        })
    }

    fn wake_peer(&self, level: Wake) {
        if self.writer.must_wake(level) {
            *self.theirs.0.lock().unwrap() = true;
            self.theirs.1.notify_one();
        }
    }

    fn try_send(&mut self, tag: u64, length: usize) -> bool {
        // SAFETY: this storage does not read the payload.
        let written = unsafe { self.writer.write(1, tag, std::ptr::null(), length) };
        self.wake_peer(if written { Wake::Always } else { Wake::Urgent });
        written
    }

    fn try_receive(&mut self, tag: u64, length: usize) -> bool {
        let Some(header) = self.reader.next_header().unwrap() else { return false };
        assert_eq!(header, (1, tag, length));
        for line in self.reader.ring.lines_of(self.reader.tail, length) {
            // SAFETY: loom checks the access.
            assert_eq!(line.payload.with(|payload| unsafe { *payload }), self.reader.tail);
        }
        if self.reader.advance(length) {
            self.wake_peer(Wake::Urgent);
        }
        true
    }

    fn sleep(&self) {
        let mut has_rung = self.ours.0.lock().unwrap();
        while !std::mem::take(&mut *has_rung) {
            has_rung = self.ours.1.wait(has_rung).unwrap();
        }
    }

    /// Waits as a real thread does: tries, arms, tries once more, and sleeps.
    fn until(&mut self, level: Wake, mut attempt: impl FnMut(&mut Self) -> bool) {
        while !attempt(self) {
            self.reader.arm(level);
            if attempt(self) {
                break;
            }
            self.sleep();
        }
    }

    fn send_all(&mut self, lengths: &[usize]) {
        (0..)
            .zip(lengths)
            .for_each(|(tag, &length)| self.until(Wake::Urgent, |end| end.try_send(tag, length)));
    }

    fn receive_all(&mut self, lengths: &[usize]) {
        (0..)
            .zip(lengths)
            .for_each(|(tag, &length)| self.until(Wake::Always, |end| end.try_receive(tag, length)));
    }
}

/// Runs both ends in every order that has at most this many preemptions.
fn check(preemptions: usize, prepare: fn(&mut End, &mut End), first: fn(&mut End), second: fn(&mut End)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let [mut one, mut other] = End::pair();
        prepare(&mut one, &mut other);
        let thread = loom::thread::spawn(move || first(&mut one));
        second(&mut other);
        thread.join().unwrap();
    });
}

#[test]
fn a_sleeper_is_woken_for_a_message_and_for_its_answer() {
    let ask = |end: &mut End| {
        end.send_all(&[SHORT]);
        end.receive_all(&[LONG]);
    };
    let answer = |end: &mut End| {
        end.receive_all(&[SHORT]);
        end.send_all(&[LONG]);
    };
    check(6, |_, _| {}, ask, answer);
}

#[test]
fn a_writer_that_found_no_room_is_woken_and_overwrites_nothing() {
    let fill = |writer: &mut End, _: &mut End| writer.send_all(&[LONG; 3]);
    let read = |end: &mut End| {
        end.receive_all(&[LONG; 3]);
        end.receive_all(&[LONG; 2]);
    };
    check(3, fill, |end| end.send_all(&[LONG; 2]), read);
}

#[test]
fn old_payload_is_never_taken_for_a_header() {
    let go_round = |writer: &mut End, reader: &mut End| {
        for _ in 0..LINES / 2 {
            writer.send_all(&[LONG]);
            reader.receive_all(&[LONG]);
        }
    };
    check(
        3,
        go_round,
        |end| end.send_all(&[SHORT, LONG, SHORT]),
        |end| end.receive_all(&[SHORT, LONG, SHORT]),
    );
}

#[test]
fn a_full_ring_wakes_a_reader_that_wants_only_what_is_urgent() {
    let park = |writer: &mut End, reader: &mut End| {
        reader.reader.arm(Wake::Urgent);
        writer.send_all(&[LONG; 3]);
        assert!(!*reader.ours.0.lock().unwrap());
    };
    let serve = |end: &mut End| {
        end.sleep();
        end.receive_all(&[LONG; 3]);
    };
    check(4, park, |end| end.send_all(&[LONG]), serve);
}
