//! Keys that are revoked alone.

use memferry::{Access, Batch, ErrorKind};
use memferry_testkit::{assert_bytes, pattern};

use crate::support::{KIB, Scenario, Side, contents, fails, peek};

memferry_testkit::cases![Scenario, a_lease_has_its_own_rights_and_its_own_end];

fn a_lease_has_its_own_rights_and_its_own_end(side: &mut Side) {
    const SIZE: usize = 100 * KIB;
    if !side.first {
        let region = side.worker.register(side.buffer(&pattern(1, SIZE)), Access::Read).unwrap();
        let [reading, writing, dropped] =
            [Access::Read, Access::ReadWrite, Access::Read].map(|access| region.lease(access).unwrap());
        [region.key(), reading.key(), writing.key(), dropped.key()]
            .iter()
            .for_each(|key| side.twin.send(key));
        side.twin.meet();
        reading.revoke().wait().unwrap();
        drop(dropped);
        side.twin.meet();
        side.twin.meet();
        assert_bytes(&contents(&region.revoke().wait().unwrap().buffer), &pattern(2, SIZE));
        side.twin.meet();
        writing.revoke().wait().unwrap();
        return;
    }
    let ([region, reading, writing, dropped], pool) =
        ([(); 4].map(|()| side.open()), side.register(&[0; SIZE]));
    let get = |theirs| side.peer.get(&Batch::new().whole(&pool, theirs), None).wait();
    let put = |theirs| side.peer.put_from(side.buffer(&pattern(2, SIZE)), theirs, None).wait();
    for theirs in [&reading, &writing, &dropped] {
        assert_eq!(get(theirs).unwrap().path, side.path(SIZE));
    }
    assert_bytes(&peek(&pool, 0), &pattern(1, SIZE));
    fails(put(&reading), ErrorKind::AccessDenied);
    side.twin.meet();
    side.twin.meet();
    fails(get(&reading), ErrorKind::Revoked);
    fails(get(&dropped), ErrorKind::Revoked);
    assert_eq!(put(&writing).unwrap().path, side.path(SIZE));
    get(&region).unwrap();
    assert_bytes(&peek(&pool, 0), &pattern(2, SIZE));
    side.twin.meet();
    side.twin.meet();
    fails(get(&writing), ErrorKind::Revoked);
}
