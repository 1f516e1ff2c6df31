//! What each target in `fuzz/` does with its input. `cargo test` gives them seeded bytes.

use std::sync::Arc;

use super::rig::{Rig, Wiring};
use crate::memory::Local;
use crate::protocol::frame::{Frame, Rights};
use crate::protocol::handshake::{Answer, Request, Secret, Writer, greeting, read_greeting};
use crate::protocol::sealed::{Address, Key};
use crate::protocol::shape::{Cursor, Shape, Side, Stretch};
use crate::protocol::signal::Signal;
use crate::settings::{Settings, TABLE};
use crate::{Access, Atomic, Filter, Memory, Slice, listener};

/// Frames and signals. A shape that passes its checks stays within its buffers.
pub fn frame(input: &[u8]) {
    let _ = Signal::decode(input);
    let Ok((frame, _)) = postcard::take_from_bytes::<Frame>(input) else {
        return assert!(Frame::decode(input).is_err());
    };
    let canonical = frame.encode();
    assert_eq!(Frame::decode(&canonical).unwrap().encode(), canonical);
    if let Frame::Assist { pieces, .. } = frame {
        pieces.into_iter().for_each(|piece| walk(piece.shape, piece.memory.length.min(u64::MAX - 1)));
    }
}

fn walk(shape: Shape, length: u64) {
    let Ok(size) = shape.measure() else { return };
    if size.bytes == 0
        || [Side::Initiator, Side::Target].iter().any(|&side| size.check(side, length).is_err())
    {
        return;
    }
    let (mut cursor, mut left) = (Cursor::new(vec![Stretch { bases: [0, 0], shape }]), size.bytes);
    for _ in 0..1000 {
        let Some(run) = cursor.next(1 << 30) else { return assert_eq!(left, 0) };
        assert!(run.offsets.iter().all(|offset| offset + run.length <= length));
        left -= run.length;
    }
}

/// Greetings and letters, from a stranger and from somebody who has the secret.
pub fn handshake(input: &[u8]) {
    let (secret, nonces) = (Secret::new(b"secret"), [[1; 16], [2; 16]]);
    let _ = read_greeting(input);
    let _ = read_greeting(&[&greeting(&nonces[0])[..4], input].concat());
    assert!(secret.read::<Request>(Writer::Caller, &nonces, input).is_none());

    let mut body = [[0; 32]; 5];
    body.as_flattened_mut().iter_mut().zip(input).for_each(|(byte, given)| *byte = *given);
    let letter = secret.write(Writer::Caller, &nonces, &body);
    let _ = secret.read::<Request>(Writer::Caller, &nonces, &letter);
    let _ = secret.read::<Answer>(Writer::Caller, &nonces, &letter);
    assert!(secret.read::<Answer>(Writer::Listener, &nonces, &letter).is_none());
}

/// Addresses and keys, as given and with a right checksum, and `host:port`.
pub fn sealed(input: &[u8]) {
    let _ = (listener::host_and_port(input), listener::not_host_and_port(input, "a"));
    let _ = (Address::unseal(input), Key::unseal(input));
    let with_seal = |start: &[u8]| {
        let bytes = [start, input].concat();
        [&bytes[..], &crc32fast::hash(&bytes).to_le_bytes()].concat()
    };
    let version = &Key { worker: 0, region: 0, lengths: Vec::new() }.seal()[4..6];
    if let Ok(mut address) = Address::unseal(&with_seal(&[b"MFad", version].concat())) {
        assert_eq!(Address::unseal(&address.seal()).unwrap().seal(), address.seal());
        crate::topology::order_routes(&mut address.ports, &[], true);
    }
    if let Ok(key) = Key::unseal(&with_seal(&[b"MFky", version].concat())) {
        assert_eq!(Key::unseal(&key.seal()).unwrap(), key);
    }
    let _ = Key::unseal(&with_seal(b"MFky"));
}

/// The first byte chooses a setting, and the rest is its value. An error names the setting.
pub fn settings(input: &[u8]) {
    let Some((&choice, text)) = input.split_first() else { return };
    let text = String::from_utf8_lossy(text).into_owned();
    let Some(entry) = TABLE.get(usize::from(choice) % (TABLE.len() + 1)) else {
        return drop(Settings::resolve(&[(text, String::new())]));
    };
    match Settings::resolve(&[(entry.name.to_owned(), text)]) {
        Ok(settings) => drop((settings.switches(), settings.notes(&[]))),
        Err(error) => assert!(error.to_string().starts_with(entry.name)),
    }
}

/// A whole worker, against a peer on shared memory that says anything.
pub fn shm_peer(input: &[u8]) {
    attack(Wiring::Staged, input);
}

/// The same over TCP, where it also forges records and segments.
pub fn tcp_peer(input: &[u8]) {
    attack(Wiring::Tcp, input);
}

const VICTIM: usize = 0;
const ATTACKER: usize = 1;
const SIZE: usize = 40 << 10;
const MARGIN: usize = 4096;
const CANARY: u8 = 0xa5;

fn guarded() -> Slice<Vec<u8>> {
    Slice::new(vec![CANARY; SIZE + 2 * MARGIN], MARGIN..MARGIN + SIZE).unwrap()
}

fn assert_margins(whole: &[u8]) {
    assert!(whole[..MARGIN] == [CANARY; MARGIN] && whole[MARGIN + SIZE..] == [CANARY; MARGIN]);
}

fn attack(wiring: Wiring, mut input: &[u8]) {
    let rig = Rig::new(2, wiring);
    // A fuzzer cannot guess a random id. Region 0 is read-only, and region 1 is not.
    let mut regions =
        [(VICTIM, false), (VICTIM, true), (ATTACKER, true)].map(|it| (it, guarded().into_inner()));
    for ((owner, write), bytes) in &mut regions {
        let part = Local::inspect(Memory::host(bytes[MARGIN..].as_mut_ptr(), SIZE)).unwrap().into_shared();
        let rights = Rights { read: true, write: *write };
        rig.cores[*owner].with(|engine| engine.register((*write).into(), Arc::new([part]), rights, true));
    }
    let (victim, peer) = (&rig.workers[VICTIM], rig.endpoint(VICTIM, ATTACKER));
    let key = Key { worker: rig.cores[ATTACKER].id, region: 1, lengths: vec![SIZE as u64] };
    let (theirs, unshared) =
        (peer.open(&key.seal()).unwrap(), victim.register(guarded(), Access::ReadWrite).unwrap());
    let (mut receives, mut others, mut atomics) = (Vec::new(), Vec::new(), Vec::new());

    while let Some((&action, rest)) = input.split_first() {
        input = rest;
        let mut take_bytes = || {
            let length = input.first().map_or(0, |&length| usize::from(length) + 1).min(input.len());
            input.split_off(..length).and_then(|bytes| bytes.get(1..)).unwrap_or_default()
        };
        match action % 16 {
            0..4 => {
                if let Ok((frame, rest)) = postcard::take_from_bytes(input) {
                    rig.cores[ATTACKER].with(|engine| engine.forge_frame(&frame));
                    input = rest;
                }
            }
            4 => _ = rig.step(ATTACKER),
            5 => receives.push(victim.recv(guarded(), Filter::any().peer(peer))),
            6 => others.push(peer.send(guarded(), 1)),
            7 => others.push(peer.get_into(guarded(), &theirs, Some(b"got"))),
            8 => others.push(peer.put_from(guarded(), &theirs, None)),
            9 => others.push(peer.read(guarded())),
            10 => atomics.push(peer.atomic(&theirs, Atomic::Add(1u64))),
            11 => others.last().into_iter().for_each(|request| request.cancel()),
            12 => drop((victim.claim(Filter::any()), victim.notifications(), peer.flush())),
            13 => drop(rig.endpoint(ATTACKER, VICTIM).send(vec![0u8; usize::from(action) << 7], 1)),
            14 if action > 127 => rig.cores[VICTIM].with(|engine| engine.begin_revocation(1)),
            14 => rig.cores[ATTACKER].with(|engine| engine.forge_on_lane(action >> 4, take_bytes())),
            _ => rig.cores[ATTACKER].with(|engine| engine.forge_on_socket(take_bytes())),
        }
        rig.step(VICTIM);
    }

    rig.shut_down();
    assert!(
        atomics.iter().all(|it| it.peek())
            && receives.iter().all(|it| it.peek())
            && others.iter().all(|it| it.peek())
    );
    let received = receives.into_iter().map(|it| it.wait().map_or_else(|it| it.buffer, |it| it.buffer));
    let used = others.into_iter().map(|it| it.wait().map_or_else(|it| it.buffer, |it| it.buffer));
    received.chain(used).for_each(|buffer| assert_margins(&buffer.into_inner()));
    assert_margins(&regions[1].1);
    let untouched = guarded().into_inner();
    assert!(regions[0].1 == untouched && unshared.revoke().wait().unwrap().buffer.into_inner() == untouched);
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    /// Mostly small, as the tags and lengths of things that decode are.
    fn plausible_bytes(rng: &mut Rng, most: usize) -> Vec<u8> {
        let byte = |rng: &mut Rng| {
            let highest = [0, 0, 1, 1, 1, 3, 15, 40, 40, 255][rng.usize(..10)];
            rng.u8(..=highest)
        };
        (0..rng.usize(..most)).map(|_| byte(rng)).collect()
    }

    fn run(target: fn(&[u8]), rounds: u64, make: impl Fn(&mut Rng) -> Vec<u8>) {
        for seed in 0..rounds {
            let input = make(&mut Rng::with_seed(seed));
            assert!(std::panic::catch_unwind(|| target(&input)).is_ok(), "seed {seed}: {input:?}");
        }
    }

    #[test]
    fn decoders_take_any_bytes() {
        run(super::frame, 300_000, |rng| plausible_bytes(rng, 64));
        run(super::handshake, 5000, |rng| plausible_bytes(rng, 256));
        run(super::sealed, 50_000, |rng| plausible_bytes(rng, 40));
    }

    #[test]
    fn settings_take_any_text() {
        let words: Vec<_> =
            "0 1 9999999999999999999 . , : ^ \\ * % - ' é inf auto intra tcp all lo K MiB ms h"
                .split(' ')
                .collect();
        run(super::settings, 5000, |rng| {
            let text: String = (0..rng.usize(..5)).map(|_| words[rng.usize(..words.len())]).collect();
            [&[rng.u8(..)], text.as_bytes()].concat()
        });
    }

    #[test]
    fn a_worker_survives_a_peer_that_says_anything() {
        run(super::shm_peer, 1500, |rng| plausible_bytes(rng, 200));
        run(super::tcp_peer, 300, |rng| plausible_bytes(rng, 200));
    }
}
