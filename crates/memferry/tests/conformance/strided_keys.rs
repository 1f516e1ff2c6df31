//! The keys that the Python package gives out for arrays with gaps.

use memferry::{Batch, ErrorKind, Span};
use memferry_testkit::Case;

use crate::support::{Placement, Scenario, Setup, Side, assert_says, peek};

memferry_testkit::cases![Scenario, a_strided_key_is_used_by_offsets_and_never_as_a_whole];

pub(crate) fn cases() -> Vec<Case> {
    Setup::on_the_host(&[Placement::Processes], CASES)
}

/// Wraps a key as the Python package does for every other byte of five: part 0, with one axis of size 3 and stride 2.
fn with_strides(key: &[u8], version: u8) -> Vec<u8> {
    let parts: Vec<(usize, Vec<(u64, i64)>)> = vec![(0, vec![(3, 2)])];
    let mut bytes = postcard::to_extend(&(key, parts), [&b"MFst"[..], &[version]].concat()).unwrap();
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

fn a_strided_key_is_used_by_offsets_and_never_as_a_whole(side: &mut Side) {
    if !side.first {
        let region = side.share(b"a.b.c");
        side.twin.meet();
        return assert_eq!(peek(&region, 0), b"a.b.C");
    }
    let (plain, ours) = (side.twin.recv(), side.register(b"....C"));
    let key = with_strides(&plain, 1);
    let theirs = side.peer.open(&key).unwrap();
    assert_eq!(theirs.lengths(), [5]);

    let mistakes = [
        side.peer.put(&Batch::new().whole(&ours, &theirs), None).wait().unwrap_err().error,
        side.peer.put_from(b"xyz".to_vec(), &theirs, None).wait().unwrap_err().error,
        side.peer.get_into(vec![0u8; 3], &theirs, None).wait().unwrap_err().error,
    ];
    mistakes.iter().for_each(|mistake| assert_says(mistake, ErrorKind::InvalidArgument, "strided"));

    side.peer.get(&Batch::new().blocks(&ours, &[0, 1, 2], &theirs, &[0, 2, 4], 1), None).wait().unwrap();
    assert_eq!(peek(&ours, 0), b"abc.C");
    assert_eq!(side.peer.get_into(vec![0u8; 2], theirs.view().offset(0), None).wait().unwrap().buffer, b"a.");
    side.peer
        .put(&Batch::new().spans(&ours, &theirs, [Span { local: 4, remote: 4, length: 1 }]), None)
        .wait()
        .unwrap();

    for index in 0..key.len() {
        let mut damaged = key.clone();
        damaged[index] ^= 0x10;
        for bytes in [&damaged[..], &key[..index]] {
            assert_eq!(side.peer.open(bytes).unwrap_err().kind(), ErrorKind::InvalidKey, "at byte {index}");
        }
    }
    assert_eq!(side.peer.open(&with_strides(&plain, 2)).unwrap_err().kind(), ErrorKind::VersionMismatch);
    side.twin.meet();
}
