//! Gets and puts by the first side. While they run, the second sits in a read of the twin's channel, so its
//! application never calls the library unless a scenario says so.

use memferry::{Access, Batch, ErrorKind, Path, Span, View};
use memferry_testkit::{assert_bytes, pattern};

use crate::support::{KIB, MIB, POISON, Scenario, Side, block, contents, fails, framed, overwrite, peek};

memferry_testkit::cases![
    Scenario,
    single_gets_and_puts_land_exactly,
    blocks_across_many_regions_move_as_one_batch,
    strided_views_regroup_rows,
    spans_of_any_size_and_alignment,
    a_notification_follows_its_data,
    bad_batches_fail_by_name_and_move_nothing,
    fences_order_and_flushes_wait,
    a_revoked_region_is_left_alone,
    a_cancelled_put_stops_writing_and_does_not_notify,
];

fn single_gets_and_puts_land_exactly(side: &mut Side) {
    const SIZE: usize = 6 * MIB;
    let (mut expected, sizes) = (pattern(1, SIZE), [0, 1, 4095, 64 * KIB, 5 * MIB + 7]);
    if side.first {
        let theirs = side.open();
        assert_eq!(theirs.lengths(), [SIZE as u64]);
        for size in sizes {
            let (at, payload) = (SIZE - size - 3, pattern(2 + size as u64, size));
            let place = theirs.view().offset(at as u64);
            let got = side.peer.get_into(side.framed(&vec![POISON; size], 77), place, None).wait().unwrap();
            assert_eq!((got.length, got.path), (size as u64, side.path(size)));
            assert_bytes(&contents(&got.buffer.into_inner()), &framed(&expected[at..][..size], 77));

            let put = side.peer.put_from(side.framed(&payload, 13), place, None).wait().unwrap();
            assert_eq!((put.length, put.path), (size as u64, side.path(size)));
            expected[at..][..size].copy_from_slice(&payload);
        }
        side.twin.send(&expected);
    } else {
        let region = side.worker.register(side.framed(&expected, 4099), Access::ReadWrite).unwrap();
        side.twin.send(region.key());
        let expected = side.twin.recv();
        assert_bytes(
            &contents(&region.revoke().wait().unwrap().buffer.into_inner()),
            &framed(&expected, 4099),
        );
    }
}

fn blocks_across_many_regions_move_as_one_batch(side: &mut Side) {
    const LAYERS: usize = 4;
    const BLOCK: usize = 4096 + 16;
    const BLOCKS: usize = 600;
    let layer = |layer: usize| pattern(layer as u64, BLOCK * BLOCKS);
    let mut random = fastrand::Rng::with_seed(1);
    let [ours, from, to]: [Vec<usize>; 3] = [(); 3].map(|()| {
        let mut ids: Vec<_> = (0..BLOCKS).collect();
        random.shuffle(&mut ids);
        ids[..400].to_vec()
    });
    let scatter = |source: &[u8], from: &[usize], mut destination: Vec<u8>, to: &[usize]| {
        for (&from, &to) in from.iter().zip(to) {
            destination[block(to, BLOCK)].copy_from_slice(&source[block(from, BLOCK)]);
        }
        destination
    };
    if side.first {
        // Separate regions here, and parts of one region there.
        let (theirs, pools) =
            (side.open(), [(); LAYERS].map(|()| side.register(&vec![POISON; BLOCK * BLOCKS])));
        let batch = |remote_ids: &[usize]| {
            let add = |batch: Batch, (part, pool)| {
                batch.blocks(pool, &ours, theirs.view().part(part), remote_ids, BLOCK as u64)
            };
            pools.iter().enumerate().fold(Batch::new(), add)
        };
        let (get, bytes) = (batch(&from), LAYERS * ours.len() * BLOCK);
        for _submission in 0..2 {
            pools.iter().for_each(|pool| pool.write(0, 0, &vec![POISON; BLOCK * BLOCKS]).unwrap());
            let done = side.peer.get(&get, None).wait().unwrap();
            assert_eq!((done.length, done.path), (bytes as u64, side.path_of_small_pieces(bytes)));
            for (index, pool) in pools.iter().enumerate() {
                assert_bytes(
                    &peek(pool, 0),
                    &scatter(&layer(index), &from, vec![POISON; BLOCK * BLOCKS], &ours),
                );
            }
        }
        assert_eq!(side.peer.put(&batch(&to), None).wait().unwrap().path, side.path_of_small_pieces(bytes));
        side.twin.meet();
    } else {
        let layers = (0..LAYERS).map(|index| side.buffer(&layer(index))).collect();
        let region = side.worker.register_all(layers, Access::ReadWrite).unwrap();
        side.twin.send(region.key());
        side.twin.meet();
        for (index, buffer) in region.revoke().wait().unwrap().buffer.iter().enumerate() {
            assert_bytes(&contents(buffer), &scatter(&layer(index), &from, layer(index), &to));
        }
    }
}

struct Strides {
    offset: usize,
    block: usize,
    row_size: usize,
    row: usize,
}

impl Strides {
    fn draw(random: &mut fastrand::Rng, piece: usize) -> Self {
        let row_size = piece * random.choice([1, 2, 3, 6]).unwrap();
        let row = row_size + random.choice([0, 1, 64]).unwrap();
        Self {
            offset: random.usize(..100),
            block: 6 * piece / row_size * row + random.usize(..3),
            row_size,
            row,
        }
    }

    fn apply<'a, R>(&self, view: View<'a, R>) -> View<'a, R> {
        view.offset(self.offset as u64)
            .block_stride(self.block as u64)
            .rows(self.row_size as u64, self.row as u64)
    }

    fn locate(&self, id: u32, byte: usize) -> usize {
        self.offset + id as usize * self.block + byte / self.row_size * self.row + byte % self.row_size
    }
}

fn strided_views_regroup_rows(side: &mut Side) {
    const SIZE: usize = MIB;
    let (mut there, mut random) = (pattern(1, SIZE), fastrand::Rng::with_seed(2));
    if !side.first {
        let region = side.share(&there);
        let expected = side.twin.recv();
        return assert_bytes(&peek(&region, 0), &expected);
    }
    let mut here = pattern(2, SIZE);
    let (theirs, pool) = (side.open(), side.register(&here));
    for (round, piece) in [1, 6, 256, 576, 5000].into_iter().flat_map(|piece| [piece; 2]).enumerate() {
        let (local, remote) = (Strides::draw(&mut random, piece), Strides::draw(&mut random, piece));
        let (local_ids, remote_ids, size) = ([9, 0, 30, 4], [1, 31, 2, 17], 6 * piece);
        let batch = Batch::new().blocks(
            local.apply(pool.view()),
            &local_ids,
            remote.apply(theirs.view()),
            &remote_ids,
            size as u64,
        );
        let is_get = round.is_multiple_of(2);
        let request = if is_get { side.peer.get(&batch, None) } else { side.peer.put(&batch, None) };
        assert_eq!(request.wait().unwrap().path, side.path(4 * size));
        for ((&ours, &other), byte) in
            local_ids.iter().zip(&remote_ids).flat_map(|ids| (0..size).map(move |byte| (ids, byte)))
        {
            let (near, far) = (&mut here[local.locate(ours, byte)], &mut there[remote.locate(other, byte)]);
            if is_get { *near = *far } else { *far = *near }
        }
        assert_bytes(&peek(&pool, 0), &here);
    }
    let column =
        side.peer.get_into(side.poisoned(30), theirs.view().offset(5).rows(3, 1000), None).wait().unwrap();
    assert_eq!(
        contents(&column.buffer),
        (0..10).flat_map(|row| there[5 + 1000 * row..][..3].to_vec()).collect::<Vec<_>>()
    );
    side.twin.send(&there);
}

fn spans_of_any_size_and_alignment(side: &mut Side) {
    const SIZE: usize = 8 * MIB;
    let (mut random, mut spans, mut ends) = (fastrand::Rng::with_seed(3), Vec::new(), [0, 0]);
    for index in 0..20_000 {
        let length = if index % 5000 == 0 { random.u64(..MIB as u64) } else { random.u64(..300) };
        let [local, remote] = ends.map(|end| end + random.u64(..9));
        spans.push(Span { local, remote, length });
        ends = [local + length, remote + length];
    }
    random.shuffle(&mut spans);
    let ranges = || {
        spans
            .iter()
            .map(|span| [span.local, span.remote].map(|start| start as usize..(start + span.length) as usize))
    };
    let (here, there) = (pattern(1, SIZE), pattern(2, SIZE));
    if side.first {
        let (theirs, source, destination) =
            (side.open(), side.register(&here), side.register(&vec![POISON; SIZE]));
        let got =
            side.peer.get(&Batch::new().spans(&destination, &theirs, spans.clone()), None).wait().unwrap();
        let put = side.peer.put(&Batch::new().spans(&source, &theirs, spans.clone()), None).wait().unwrap();
        assert_eq!([got.path, put.path], [side.path_of_small_pieces(MIB); 2]);
        let mut expected = vec![POISON; SIZE];
        ranges().for_each(|[local, remote]| expected[local].copy_from_slice(&there[remote]));
        assert_bytes(&peek(&destination, 0), &expected);
        side.twin.meet();
    } else {
        let (region, mut expected) = (side.share(&there), there);
        side.twin.meet();
        ranges().for_each(|[local, remote]| expected[remote].copy_from_slice(&here[local]));
        assert_bytes(&peek(&region, 0), &expected);
    }
}

fn a_notification_follows_its_data(side: &mut Side) {
    const SIZE: usize = 8 * MIB;
    if side.first {
        let (theirs, pool) = (side.open(), side.register(&pattern(1, SIZE)));
        let batch = Batch::new().whole(&pool, &theirs);
        // This side does not call the library again until the other has seen the notification.
        let put = side.peer.put(&batch, Some(b"put"));
        side.twin.meet();
        assert_eq!(put.wait().unwrap().path, side.path(SIZE));
        let get = side.peer.get(&batch, Some(&pattern(9, MIB)));
        side.twin.meet();
        assert_eq!(get.wait().unwrap().path, side.path(SIZE));
        assert_bytes(&peek(&pool, 0), &pattern(2, SIZE));
        assert_eq!(side.peer.notify(b"").wait().unwrap().path, Path::Inline);
    } else {
        let region = side.share(&vec![POISON; SIZE]);
        assert_eq!(side.next_notification(), b"put");
        assert_bytes(&peek(&region, 0), &pattern(1, SIZE));
        region.write(0, 0, &pattern(2, SIZE)).unwrap();
        side.twin.meet();
        assert_bytes(&side.next_notification(), &pattern(9, MIB));
        region.write(0, 0, &vec![POISON; SIZE]).unwrap();
        side.twin.meet();
        assert_eq!(side.next_notification(), b"");
    }
}

fn bad_batches_fail_by_name_and_move_nothing(side: &mut Side) {
    use ErrorKind::{AccessDenied, InvalidArgument, OutOfBounds, Revoked};
    const SIZE: usize = 64 * KIB;
    if !side.first {
        let regions = [Access::ReadWrite, Access::Read, Access::Write].map(|access| {
            let region = side.worker.register(side.buffer(&pattern(1, SIZE)), access).unwrap();
            side.twin.send(region.key());
            region
        });
        let gone = side.register(&[0; 8]);
        let key = gone.key().to_vec();
        gone.revoke().wait().unwrap();
        side.twin.send(&key);
        side.twin.meet();
        assert!(side.worker.notifications().is_empty());
        return regions.iter().for_each(|region| assert_bytes(&peek(region, 0), &pattern(1, SIZE)));
    }
    let ([theirs, read_only, write_only, stale], pool) =
        ([(); 4].map(|()| side.open()), side.register(&pattern(2, SIZE)));
    // Each begins with a span that is valid, and that must not move either.
    let good = || Batch::new().spans(&pool, &theirs, [Span { local: 0, remote: 0, length: 100 }]);
    let span = |local, remote, length| good().spans(&pool, &theirs, [Span { local, remote, length }]);
    let (size, revoked) = (SIZE as u64, side.register(&[0; 8]));
    let on_revoked = good().blocks(&revoked, &[0], &theirs, &[0], 8);
    revoked.revoke().wait().unwrap();
    for (batch, kind) in [
        (span(size - 9, 0, 10), OutOfBounds),
        (span(0, size - 9, 10), OutOfBounds),
        (span(0, size + 1, 0), OutOfBounds),
        (span(0, u64::MAX, 2), OutOfBounds),
        (span(1, 1, u64::MAX), OutOfBounds),
        (good().blocks(&pool, &[0, 16], &theirs, &[0, 1], 4096), OutOfBounds),
        (good().blocks(&pool, &[0, 1], &theirs, &[16, 1], 4096), OutOfBounds),
        (good().blocks(&pool, &[0], &theirs, &[-1], 4096), OutOfBounds),
        (good().blocks(&pool, &[0], &theirs, &[1u64 << 32], 4096), OutOfBounds),
        (good().blocks(&pool, &[0], theirs.view().block_stride(1 << 63), &[2], 8), OutOfBounds),
        (good().blocks(&pool, &[0], theirs.view().rows(8, size - 7), &[0], 16), OutOfBounds),
        (good().blocks(&pool, &[0], theirs.view().part(1), &[0], 8), OutOfBounds),
        (good().blocks(pool.view().part(1), &[0], &theirs, &[0], 8), OutOfBounds),
        (good().blocks(&pool, &[0, 1], &theirs, &[0], 8), InvalidArgument),
        (good().blocks(&pool, &[0], theirs.view().rows(3, 8), &[0], 8), InvalidArgument),
        (good().blocks(&pool, &[0], theirs.view().rows(0, 8), &[0], 8), InvalidArgument),
        (
            good().blocks(pool.view().rows(1, 0), &[0], theirs.view().rows(1, 0), &[0], 1 << 60),
            InvalidArgument,
        ),
        (good().spans(pool.view().rows(4, 8), &theirs, []), InvalidArgument),
        (good().whole(&pool, &stale), InvalidArgument),
        (good().blocks(&pool, &[0], &stale, &[0], 8), Revoked),
        (on_revoked, Revoked),
    ] {
        fails(side.peer.get(&batch, Some(b"never")).wait(), kind);
        fails(side.peer.put(&batch, Some(b"never")).wait(), kind);
    }
    fails(side.peer.put(&good().whole(&pool, &read_only), Some(b"never")).wait(), AccessDenied);
    fails(side.peer.get(&good().whole(&pool, &write_only), Some(b"never")).wait(), AccessDenied);
    fails(side.peer.put_from(side.poisoned(SIZE + 1), &theirs, None).wait(), OutOfBounds);
    fails(side.peer.put(&good(), Some(&vec![0; MIB + 1])).wait(), InvalidArgument);
    assert_bytes(&peek(&pool, 0), &pattern(2, SIZE));

    assert_eq!(
        side.peer.get(&Batch::new().whole(&pool, &read_only), None).wait().unwrap().path,
        side.path(SIZE)
    );
    assert_bytes(&peek(&pool, 0), &pattern(1, SIZE));
    let nothing = span(size, size, 0).blocks(&pool, &[0u8; 0], &theirs, &[0u8; 0], 8).blocks(
        &pool,
        &[3],
        &theirs,
        &[3],
        0,
    );
    assert_eq!(side.peer.put(&nothing, None).wait().unwrap().length, 100);
    side.twin.meet();
}

fn fences_order_and_flushes_wait(side: &mut Side) {
    const SIZE: usize = 6 * MIB;
    let expected = [pattern(1, SIZE - 8), pattern(2, 8)].concat();
    if side.first {
        let (theirs, buffers) =
            (side.open(), [side.buffer(&pattern(1, SIZE)), side.buffer(&pattern(2, 8)), side.poisoned(SIZE)]);
        let [large, small, out] = buffers;
        // Unfenced, the short put would finish first, and the long one overwrite it.
        let first = side.peer.put_from(large, &theirs, None);
        side.peer.fence().unwrap();
        let second = side.peer.put_from(small, theirs.view().offset(SIZE as u64 - 8), None);
        side.peer.fence().unwrap();
        let third = side.peer.get_into(out, &theirs, None);
        side.peer.flush().wait().unwrap();
        let [_, _, got] = [first, second, third].map(|request| {
            assert!(request.is_finished());
            request.wait().unwrap()
        });
        assert_eq!(got.path, side.path(SIZE));
        assert_bytes(&contents(&got.buffer), &expected);
        side.twin.meet();
    } else {
        let region = side.share(&vec![POISON; SIZE]);
        side.twin.meet();
        assert_bytes(&peek(&region, 0), &expected);
    }
}

fn a_revoked_region_is_left_alone(side: &mut Side) {
    const SIZE: usize = 3 * MIB;
    if side.first {
        let (theirs, pool) = (side.open(), side.register(&pattern(1, SIZE)));
        let batch = Batch::new().whole(&pool, &theirs);
        assert_eq!(side.peer.put(&batch, None).wait().unwrap().path, side.path(SIZE));
        side.twin.meet();
        let mut window: std::collections::VecDeque<_> = (0..4).map(|_| side.peer.put(&batch, None)).collect();
        while window
            .pop_front()
            .unwrap()
            .wait()
            .inspect_err(|failure| assert_eq!(failure.kind(), ErrorKind::Revoked))
            .is_ok()
        {
            window.push_back(side.peer.put(&batch, None));
        }
        window.into_iter().for_each(|put| drop(put.wait()));
        side.twin.meet();
        fails(side.peer.put(&batch, None).wait(), ErrorKind::Revoked);
        side.twin.meet();
    } else {
        let region = side.share(&vec![0; SIZE]);
        side.twin.meet();
        let mut buffer = region.revoke().wait().unwrap().buffer;
        overwrite(&mut buffer, &vec![POISON; SIZE]);
        side.twin.meet();
        side.twin.meet();
        assert_bytes(&contents(&buffer), &vec![POISON; SIZE]);
    }
}

fn a_cancelled_put_stops_writing_and_does_not_notify(side: &mut Side) {
    const SIZE: usize = 16 * MIB;
    if side.first {
        let (theirs, source) = (side.open(), side.buffer(&pattern(1, SIZE)));
        assert_eq!(
            side.peer.put_from(side.poisoned(MIB), &theirs, None).wait().unwrap().path,
            side.path(MIB)
        );
        let put = side.peer.put_from(source, &theirs, Some(b"landed"));
        put.cancel();
        // The cancellation may come too late.
        let landed =
            put.wait().inspect_err(|failure| assert_eq!(failure.kind(), ErrorKind::Cancelled)).is_ok();
        side.twin.exchange(&[landed.into()]);
        side.peer.flush().wait().unwrap();
        side.twin.meet();
    } else {
        let region = side.share(&vec![0; SIZE]);
        let landed = side.twin.recv() == [1];
        assert_eq!(side.worker.notifications().len(), usize::from(landed));
        if landed {
            assert_bytes(&peek(&region, 0), &pattern(1, SIZE));
        }
        region.write(0, 0, &vec![POISON; SIZE]).unwrap();
        side.twin.send(&[]);
        side.twin.meet();
        assert_bytes(&peek(&region, 0), &vec![POISON; SIZE]);
    }
}
