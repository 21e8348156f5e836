use mlx5_core::Mkey;
use mlx5_core::dma::DmaBuffer;
use mlx5_ib::*;
use mlx5_sim::Profile;

use crate::link::*;

#[test]
fn messages_of_any_length_arrive_on_every_kind_of_link() {
    let links = [
        Link::roce(),
        Link::addressed(Profile::Cx6dx, ["2001:db8::1", "2001:db8::2"]),
        Link::new(Profile::Cx4lx),
        Link::new(Profile::Ib),
    ];
    for mut link in links {
        for kind in [QpKind::Reliable, QpKind::Unreliable] {
            let (mut a, mut b) = link.connect(kind, QpSizes::default());
            for (id, len) in (0..).zip([1, 3, 1023, 1024, 1025, 70_001]) {
                let message = pattern(id as u8, len);
                receive_into(&mut b, id + 100, link.b.buffer(&vec![0; len + 5]));
                a.sends()
                    .batch()
                    .post(id, Operation::Send, SIGNALED, [link.a.buffer(&message)])
                    .unwrap();
                assert_eq!(link.a.reap(&mut a, 1), [(id, SENT)]);
                assert_eq!(link.b.reap(&mut b, 1), [(id + 100, received(len as u32))]);
                assert_eq!(take_received(&mut b, len + 5), [message, vec![0; 5]].concat());
            }
        }
        link.finish();
    }
}

#[test]
fn immediates_inline_data_and_empty_messages() {
    let mut link = Link::roce();
    let (mut a, mut b) = link.reliable();
    let target = link.b.buffer(&[0; 8]);
    (0..3).for_each(|id| receive_into(&mut b, id, link.b.buffer(&[0; 64])));
    let mut batch = a.sends().batch();
    batch
        .post_inline(0, Operation::SendImmediate(0x0102_0304), SendFlags::NONE, &pattern(1, 64))
        .unwrap();
    batch
        .post_inline(1, Operation::WriteImmediate(target.remote(), 7), SendFlags::NONE, b"written!")
        .unwrap();
    batch.post(2, Operation::Send, SIGNALED, []).unwrap();
    drop(batch);

    assert_eq!(link.a.reap(&mut a, 1), [(2, SENT)]);
    assert!(a.sends().is_idle());
    let expected = [
        (0, Outcome::Received { bytes: 64, extra: Extra::Immediate(0x0102_0304) }),
        (1, Outcome::Received { bytes: 8, extra: Extra::WriteImmediate(7) }),
        (2, received(0)),
    ];
    assert_eq!(link.b.reap(&mut b, 3), expected);
    assert_eq!(
        (take_received(&mut b, 64), contents(&target, 8)),
        (pattern(1, 64), b"written!".to_vec())
    );
    drop((a, b, target));
    link.finish();
}

#[test]
fn requests_of_every_size_wrap_around_the_ring() {
    let mut link = Link::roce();
    let (mut a, b) = link
        .connect(QpKind::Reliable, QpSizes { sends: 1, inline_bytes: 972, ..QpSizes::default() });
    let target = link.b.buffer(&[0; 972]);
    for len in (0..=972).chain([972, 60, 61, 972]) {
        let bytes = pattern(len as u8, len);
        a.sends()
            .batch()
            .post_inline(len as u64, Operation::Write(target.remote()), SIGNALED, &bytes)
            .unwrap();
        assert_eq!(link.a.reap(&mut a, 1), [(len as u64, Outcome::Sent(Sent::Write))]);
        assert_eq!(contents(&target, len), bytes);
    }
    drop((a, b, target));
    link.finish();
}

#[test]
fn counters_wrap_at_16_bits_with_both_cqe_sizes() {
    let mut link = Link::roce();
    let wide = CqConfig { entries: 255, entry_size: CqeSize::Bytes128 };
    link.b.cq = CompletionQueue::create(&link.b.eq, &wide).unwrap();
    let (mut a, mut b) = link.reliable();
    for first in (0..66_000).step_by(64) {
        let ids = first..first + 64;
        let (mut receives, mut sends) = (b.receives().unwrap().batch(), a.sends().batch());
        for id in ids.clone() {
            receives.post(id, []).unwrap();
            let flags = if id % 16 == 15 { SIGNALED } else { SendFlags::NONE };
            sends.post(id, Operation::Send, flags, []).unwrap();
        }
        drop((receives, sends));
        assert_eq!(link.a.reap(&mut a, 4), [15, 31, 47, 63].map(|id| (first + id, SENT)));
        assert!(link.b.reap(&mut b, 64).into_iter().map(|(id, _)| id).eq(ids));
    }
    drop((a, b));
    link.finish();
}

#[test]
fn gather_and_scatter_lists_keep_their_order() {
    let mut link = Link::roce();
    let (mut a, mut b) = link.connect(
        QpKind::Reliable,
        QpSizes { send_buffers: 30, receive_buffers: 3, ..QpSizes::default() },
    );
    let message = pattern(9, 3000);
    let mut rest = link.a.buffer(&message);
    let mut pieces: Vec<_> = (0..29).map(|_| rest.split_front(100).unwrap()).collect();
    pieces.push(rest);
    let parts = [1, 1999, 1500].map(|len| link.b.buffer(&vec![0; len]));
    b.receives().unwrap().batch().post(1, parts).unwrap();
    a.sends().batch().post(2, Operation::Send, SIGNALED, pieces).unwrap();

    assert_eq!(
        (link.a.reap(&mut a, 1), link.b.reap(&mut b, 1)),
        (vec![(2, SENT)], vec![(1, received(3000))])
    );
    assert_eq!([1, 1999, 1000].map(|len| take_received(&mut b, len)).concat(), message);
    assert_eq!(std::iter::from_fn(|| a.sends().take_buffer()).count(), 30);
    drop((a, b));
    link.finish();
}

#[test]
fn a_fenced_write_sends_what_the_read_before_it_fetched() {
    let mut link = Link::roce();
    let (mut a, b) = link.reliable();
    let (source, copy) = (link.b.buffer(&pattern(4, 10_000)), link.b.buffer(&[0; 10_000]));
    let staging = DmaBuffer::new(link.a.device.bus(), 10_000).unwrap();
    let key = Mkey::physical(&link.a.pd).unwrap();
    let list = [Sge::new(staging.bus_address(), 10_000, key.key()).unwrap()];
    let mut batch = a.sends().batch();
    #[allow(unsafe_code)]
    // SAFETY: `staging` outlives both requests.
    unsafe {
        batch.post_raw(1, Operation::Read(source.remote()), SIGNALED, &list).unwrap();
        batch
            .post_raw(2, Operation::Write(copy.remote()), SIGNALED | SendFlags::FENCE, &list)
            .unwrap();
    }
    drop(batch);
    assert_eq!(
        link.a.reap(&mut a, 2),
        [(1, Outcome::Sent(Sent::Read(10_000))), (2, Outcome::Sent(Sent::Write))]
    );
    assert_eq!(contents(&copy, 10_000), pattern(4, 10_000));
    drop((a, b, source, copy, staging, key));
    link.finish();
}

#[test]
fn atomics_fetch_the_old_value() {
    let mut link = Link::roce();
    assert_eq!(link.a.verbs.limits().atomics, Some(AtomicOrder::Host));
    let (mut a, b) = link.reliable();
    let word = link.b.buffer(&40u64.to_ne_bytes());
    let remote = word.remote();
    let steps = [
        (Operation::FetchAdd(remote, 2), 40u64, 42u64),
        (Operation::CompareSwap { remote, expected: 41, new: 1 }, 42, 42),
        (Operation::CompareSwap { remote, expected: 42, new: 1 << 40 }, 42, 1 << 40),
    ];
    for (operation, before, after) in steps {
        a.sends().batch().post(0, operation, SIGNALED, [link.a.buffer(&[0; 8])]).unwrap();
        assert_eq!(link.a.reap(&mut a, 1), [(0, Outcome::Sent(Sent::Atomic))]);
        assert_eq!(contents(&a.sends().take_buffer().unwrap(), 8), before.to_ne_bytes());
        assert_eq!(contents(&word, 8), after.to_ne_bytes());
    }
    drop((a, b, word));
    link.finish();
}

#[test]
fn a_posted_buffer_cannot_be_had_or_freed_until_its_request_ends() {
    let mut link = Link::roce();
    let (mut a, mut b) = link.reliable();
    let (region, buffer) = MemoryRegion::allocate(&link.b.pd, 64, Access::LOCAL_WRITE).unwrap();
    receive_into(&mut b, 1, buffer);
    assert!(b.receives().unwrap().take_buffer().is_none());
    assert_eq!(region.destroy().unwrap_err().to_string(), "a buffer of the region still exists");
    link.b.device.maintain().unwrap();

    a.sends().batch().post_inline(2, Operation::Send, SIGNALED, b"still there").unwrap();
    assert_eq!(link.b.reap(&mut b, 1), [(1, received(11))]);
    assert_eq!(take_received(&mut b, 11), b"still there");
    drop((a, b));
    link.finish();
}

#[test]
fn a_cq_is_resized_with_completions_waiting() {
    let mut link = Link::roce();
    link.a.cq = CompletionQueue::create(&link.a.eq, &CqConfig::new(7)).unwrap();
    let (mut a, b) = link.reliable();
    let target = link.b.buffer(&[0]);
    let mut ids = 0..;
    for (size, waiting) in [(100, 7), (3, 3), (15, 0), (7, 5)] {
        let posted: Vec<u64> = ids.by_ref().take(waiting + 1).collect();
        let mut post = |id| {
            a.sends()
                .batch()
                .post_inline(id, Operation::Write(target.remote()), SIGNALED, &[1])
                .unwrap()
        };
        posted[..waiting].iter().for_each(|&id| post(id));
        link.a.sim.advance(std::time::Duration::from_millis(1));
        link.a.cq.resize(size).unwrap();
        post(posted[waiting]);
        assert_eq!(
            link.a.reap(&mut a, waiting + 1).into_iter().map(|(id, _)| id).collect::<Vec<_>>(),
            posted
        );
        assert!(link.a.cq.capacity() >= size && link.a.is_quiet());
    }
    drop((a, b, target));
    link.finish();
}

#[test]
fn sixty_four_mib_arrive_intact_over_a_wire_that_drops_repeats_and_reorders() {
    const PIECE: usize = 16 << 20;
    let mut link = Link::roce();
    let (mut a, mut b) = (link.a.qp(QpKind::Reliable), link.b.qp(QpKind::Reliable));
    link.join(&mut a, &mut b, |connection| connection.mtu = Mtu::Bytes4096);
    link.cable.impair(mlx5_sim::Impairments {
        drop: 0.05,
        duplicate: 0.05,
        reorder: 0.05,
        seed: 64,
    });
    // The pattern's length is odd, so that a packet in the wrong place shows.
    let data = pattern(1, 100_003).repeat(4 * PIECE / 100_003 + 1);
    let [sent, written, read, also_written] =
        [0, 1, 2, 3].map(|index| &data[index * PIECE..][..PIECE]);
    let empty = vec![0; PIECE];

    let (targets, source) = ([(); 2].map(|()| link.b.buffer(&empty)), link.b.buffer(read));
    receive_into(&mut b, 9, link.b.buffer(&empty));
    let requests = [
        (Operation::Read(source.remote()), &empty[..]),
        (Operation::Send, sent),
        (Operation::Write(targets[0].remote()), written),
        (Operation::Write(targets[1].remote()), also_written),
    ];
    for (id, (operation, bytes)) in (0..).zip(requests) {
        a.sends().batch().post(id, operation, SIGNALED, [link.a.buffer(bytes)]).unwrap();
    }
    let expected = [Sent::Read(PIECE as u32), Sent::Message, Sent::Write, Sent::Write];
    assert!(link.a.reap(&mut a, 4).into_iter().eq((0..).zip(expected.map(Outcome::Sent))));
    assert_eq!(link.b.reap(&mut b, 1), [(9, received(PIECE as u32))]);
    assert!(
        contents(&a.sends().take_buffer().unwrap(), PIECE) == read
            && take_received(&mut b, PIECE) == sent
    );
    assert!(
        contents(&targets[0], PIECE) == written && contents(&targets[1], PIECE) == also_written
    );
    drop((a, b, targets, source));
    link.finish();
}

#[test]
fn a_buffer_keeps_its_place_in_the_ring_until_it_is_taken_back() {
    let mut link = Link::roce();
    let sizes = QpSizes { sends: 4, inline_bytes: 8, ..QpSizes::default() };
    let (mut a, b) = link.connect(QpKind::Reliable, sizes);
    let (target, source) = (link.b.buffer(&[0; 8]), link.a.buffer(b"held"));
    let (write, capacity) = (Operation::Write(target.remote()), a.sends().capacity());
    let mut inline = |a: &mut Qp<_>| {
        a.sends().batch().post_inline(0, write, SIGNALED, b"x")?;
        Ok(link.a.reap(a, 1).len())
    };
    assert_eq!(inline(&mut a), Ok(1));
    a.sends().batch().post(1, write, SendFlags::NONE, [source]).unwrap();
    (1..capacity).for_each(|_| assert_eq!(inline(&mut a), Ok(1)));
    assert_eq!(inline(&mut a), Err(PostError::Full));

    assert_eq!(contents(&a.sends().take_buffer().unwrap(), 4), b"held");
    (0..3 * capacity).for_each(|_| assert_eq!(inline(&mut a), Ok(1)));
    assert!(a.sends().take_buffer().is_none());
    drop((a, b, target));
    link.finish();
}

#[test]
fn a_receive_queue_is_full_until_its_buffers_are_taken_back() {
    let mut link = Link::roce();
    let sizes = QpSizes { receives: 4, inline_bytes: 8, ..QpSizes::default() };
    let (mut a, mut b) = link.connect(QpKind::Reliable, sizes);
    let capacity = b.receives().unwrap().capacity();
    (0..capacity).for_each(|id| receive_into(&mut b, id.into(), link.b.buffer(&[0; 8])));
    a.sends().batch().post_inline(0, Operation::Send, SIGNALED, b"x").unwrap();
    assert_eq!(
        (link.a.reap(&mut a, 1), link.b.reap(&mut b, 1)),
        (vec![(0, SENT)], vec![(0, received(1))])
    );

    let refused = b.receives().unwrap().batch().post(9, [link.b.buffer(&[0; 8])]).unwrap_err();
    assert_eq!((refused.error, take_received(&mut b, 1)), (PostError::Full, b"x".into()));
    b.receives().unwrap().batch().post(9, refused.buffers).unwrap();
    drop((a, b));
    link.finish();
}
