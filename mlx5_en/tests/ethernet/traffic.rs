//! Frames in and out through the owning layer.

use std::panic::{AssertUnwindSafe, catch_unwind};

use mlx5_en::*;
use mlx5_sim::{Profile, Sim};

use crate::frames::*;
use crate::rig::*;

#[test]
fn frames_of_every_length_leave_and_arrive_intact() {
    for profile in PROFILES {
        let rig = Rig::new(profile);
        let (mut sender, mut receiver) = (rig.sender(8, 2048), rig.receiver(8));
        for len in (14..140).chain(1500..=1518) {
            let (out, back) = (plain(PEER, len, len), plain(CARD, len, len));
            assert_eq!(rig.send(&mut sender, &out, Offloads::default()), Ok(vec![padded(&out)]));
            assert_eq!(rig.deliver(&mut receiver, &back).unwrap().0, padded(&back));
        }
        assert_eq!((sender.stats().frames, receiver.stats().frames), (145, 145));
        sender.destroy().unwrap();
        receiver.destroy().unwrap();
        rig.finish(());
    }
}

#[test]
fn a_burst_has_one_completion_and_allocates_nothing() {
    let rig = Rig::new(Profile::Cx6dx);
    let (mut sender, mut receiver) = (rig.sender(32, 64), rig.receiver(32));
    let (allocations, start) = (rig.sim.allocation_count(), mlx5_core::Platform::now(&rig.sim));
    let frames: Vec<_> = (0..32).map(|seed| plain(PEER, 64, seed)).collect();
    frames.iter().for_each(|frame| push(&mut sender, frame).unwrap());
    assert_eq!(rig.sent().len(), 0);
    sender.flush();
    assert_eq!(rig.sent(), frames);
    assert_eq!(rig.sim.snapshot().cqs.iter().map(|cq| cq.completions).sum::<u64>(), 1);
    assert_eq!(sender.reclaim(), 32);
    assert!(sender.is_idle());

    (0..32).for_each(|seed| rig.inject(&plain(CARD, 64, seed)));
    assert_eq!([20, 20, 20].map(|most| receiver.receive(most, |_, _| ())), [20, 12, 0]);
    assert_eq!(rig.sim.allocation_count(), allocations);
    assert_eq!(mlx5_core::Platform::now(&rig.sim), start, "something waited");
    rig.finish((sender, receiver));
}

#[test]
fn rings_lap_and_their_sixteen_bit_counters_wrap() {
    let rig = Rig::new(Profile::Cx4lx);
    let (mut sender, mut receiver) = (rig.sender(32, 64), rig.receiver(32));
    let (mut out, mut back) = (plain(PEER, 60, 0), plain(CARD, 60, 0));
    let mut expected = 0u32;
    for burst in 0..2130u32 {
        for serial in burst * 31..(burst + 1) * 31 {
            out[20..24].copy_from_slice(&serial.to_be_bytes());
            push(&mut sender, &out).unwrap();
        }
        sender.flush();
        rig.sim.card(|card| {
            for frame in rig.sent() {
                back[20..24].copy_from_slice(&frame[20..24]);
                card.receive(&back);
            }
        });
        receiver.receive(64, |frame, _| {
            assert_eq!(frame[20..24], expected.to_be_bytes());
            expected += 1;
        });
    }
    assert_eq!(expected, 2130 * 31);
    rig.finish((sender, receiver));
}

#[test]
fn a_frame_that_is_inlined_whole_has_no_empty_buffer() {
    let rig = Rig::new(Profile::Cx4lx);
    let mut sender = rig.sender(8, 64);
    let eapol_start = [&[1, 0x80, 0xc2, 0, 0, 3][..], &CARD.0, &[0x88, 0x8e, 1, 1, 0, 0]].concat();
    let sent = rig.send(&mut sender, &eapol_start, Offloads::default());
    assert_eq!(sent, Ok(vec![padded(&eapol_start)]));
    assert_eq!(sender.stats().faults, 0);
    rig.finish(sender);
}

#[test]
fn the_driver_pads_for_a_card_that_does_not() {
    let rig = Rig::new(with(Profile::Cx6dx, &["pad_tx_eth_packet=0"]));
    let mut sender = rig.sender(8, 64);
    let frame = plain(PEER, 42, 0);
    assert_eq!(rig.send(&mut sender, &frame, Offloads::default()), Ok(vec![padded(&frame)]));
    assert_eq!(rig.sim.snapshot().sqs[0].last_inlined, 60);
    rig.finish(sender);
}

#[test]
fn tiny_and_oversized_frames_are_refused_and_harm_nothing() {
    for profile in PROFILES {
        let rig = Rig::new(profile);
        let (mut sender, mut receiver) = (rig.sender(1, 4096), rig.receiver(4));
        let (none, tag) = (Offloads::default(), Offloads { vlan: Some(1), ..Default::default() });
        for len in [0, 1, 13] {
            assert_eq!(rig.send(&mut sender, &vec![2; len], none), Err(SendError::TooShort));
        }
        for (len, offloads) in [(1519, none), (1515, tag), (4097, none)] {
            assert_eq!(
                rig.send(&mut sender, &plain(PEER, len, 0), offloads),
                Err(SendError::TooLong)
            );
        }
        assert_eq!(rig.deliver(&mut receiver, &plain(CARD, 1519, 0)), None);
        assert_eq!(rig.deliver(&mut receiver, &CARD.0), None);

        assert_eq!(rig.send(&mut sender, &plain(PEER, 1514, 0), tag).unwrap().len(), 1);
        assert!(rig.deliver(&mut receiver, &plain(CARD, 1518, 0)).is_some());
        assert_eq!((sender.stats().restarts, receiver.stats().restarts), (0, 0));
        rig.finish((sender, receiver));
    }
}

#[test]
fn the_mtu_is_set_in_both_places_and_never_outgrows_a_buffer() {
    let rig = Rig::new(Profile::Cx6dx);
    let small = rig.receiver(4);
    let refused = rig.ethernet.set_mtu(9000).unwrap_err();
    assert_eq!(refused.to_string(), "a receive queue's buffers are too small for this MTU");
    assert_eq!((rig.ethernet.mtu(), rig.sim.snapshot().vport_mtu), (1500, 1522));
    small.destroy().unwrap();

    rig.ethernet.set_mtu(9000).unwrap();
    assert_eq!((rig.device.mtu(), rig.sim.snapshot().vport_mtu), (Ok(9000), 9022));
    let config = ReceiveConfig { buffer_bytes: Some(2048), ..Default::default() };
    let refused = rig.ethernet.receiver(&config).err().unwrap().to_string();
    assert_eq!(refused, "the size of a receive buffer must be 9018 to 1048576, not 2048");

    let (mut sender, mut receiver) = (rig.sender(2, 9018), rig.receiver(4));
    let (out, back) = (plain(PEER, 9014, 1), plain(CARD, 9018, 2));
    assert_eq!(rig.send(&mut sender, &out, Offloads::default()), Ok(vec![out.clone()]));
    assert_eq!(rig.deliver(&mut receiver, &back).unwrap().0, back);
    rig.ethernet.set_mtu(1500).unwrap();
    assert_eq!(rig.send(&mut sender, &out, Offloads::default()), Err(SendError::TooLong));
    rig.finish((sender, receiver));
}

#[test]
fn a_frame_is_forwarded_in_its_own_buffer() {
    let rig = Rig::new(Profile::Cx6dx);
    let (mut sender, mut receiver) = (rig.sender(4, 1518), rig.receiver(4));
    for seed in 0..20 {
        rig.inject(&plain(CARD, 100, seed));
        let mut taken = None;
        receiver.take(1, |buffer, _| taken = Some(buffer));
        let mut buffer = taken.unwrap();
        buffer[..6].copy_from_slice(&PEER.0);
        receiver.recycle(sender.allocate(0).unwrap()).unwrap();
        sender.push(buffer, Offloads::default()).unwrap();
        sender.flush();
        assert_eq!(rig.sent(), [plain(PEER, 100, seed)]);
    }
    sender.destroy().unwrap();
    receiver.destroy().unwrap();
    rig.finish(());
}

#[test]
fn a_buffer_that_is_too_small_or_another_cards_is_refused() {
    let (rig, other) = (Rig::new(Profile::Cx6dx), Rig::new(Profile::Cx6dx));
    let (mut sender, mut receiver) = (rig.sender(4, 64), rig.receiver(4));
    let mut stranger = other.sender(4, 2048);
    assert!(receiver.recycle(sender.allocate(60).unwrap()).is_err());
    let foreign = receiver.recycle(stranger.allocate(60).unwrap()).unwrap_err();
    assert_eq!(sender.push(foreign, Offloads::default()).unwrap_err().0, SendError::ForeignBuffer);
    rig.finish((sender, receiver));
    other.finish(stranger);
}

#[test]
fn queues_run_on_their_own_threads_between_two_cards() {
    const FRAMES: usize = 200;
    let (left, right, _cable) = Sim::pair(Profile::Cx6dx, Profile::Cx6dx);
    let [left, right] = [left, right].map(|sim| {
        let device = mlx5_core::Device::open(sim, &Default::default()).unwrap();
        Ethernet::open(&device, &Config::default()).unwrap()
    });
    let mut receiver = right.receiver(&ReceiveConfig::default()).unwrap();
    let (to, id) = (right.mac().unwrap(), receiver.id());
    let senders = [0, 1].map(|_| left.sender(&SenderConfig::default()).unwrap());
    let mut seen = std::thread::scope(|scope| {
        for mut sender in senders {
            scope.spawn(move || {
                for len in 100..100 + FRAMES {
                    push(&mut sender, &plain(to, len, len)).unwrap();
                    sender.flush();
                }
            });
        }
        scope.spawn(|| right.set_moderation(id, Moderation { count: 8, period_us: 8 }).unwrap());
        drain(&mut receiver)
    });
    seen.extend(drain(&mut receiver));
    assert_eq!(seen.len(), 2 * FRAMES);
    assert!(seen.iter().all(|(frame, _)| *frame == plain(to, frame.len(), frame.len())));
}

#[test]
fn a_burst_goes_to_the_queues_of_its_priorities_and_stops_at_a_refusal() {
    let rig = Rig::new(Profile::Cx6dx);
    let config = SenderConfig { buffers: 8, ..Default::default() };
    let mut sender = rig.ethernet.sender(&config).unwrap();
    let mut burst = |frames: &[Vec<u8>]| {
        let mut next = frames.iter();
        let fill = |bytes: &mut [u8]| bytes.copy_from_slice(next.next().unwrap());
        let outcome = sender.push_burst(frames.iter().map(Vec::len), Offloads::default(), fill);
        sender.flush();
        let mut sent = rig.sent();
        sent.sort();
        (outcome, sent)
    };
    let priorities = [3, 3, 0, 5, 3, 5, 5, 3, 0, 0].into_iter().zip(0..);
    let frames: Vec<_> =
        priorities.map(|(priority, seed)| tagged(&plain(PEER, 64, seed), priority << 13)).collect();
    let sorted = |count: usize| {
        let mut first = frames[..count].to_vec();
        first.sort();
        first
    };
    assert_eq!(burst(&frames[..8]), (Ok(()), sorted(8)));
    let counters = rig.sim.snapshot().counters.priorities;
    assert_eq!([0, 3, 5].map(|priority| counters[priority].tx.frames), [1, 4, 3]);

    assert_eq!(burst(&frames), (Err((SendError::Full, 8)), sorted(8)));
    for (len, error) in [(13, SendError::TooShort), (1 << 16, SendError::TooLong)] {
        let refused = [&frames[..3], &[vec![0; len]], &frames[3..5]].concat();
        assert_eq!(burst(&refused), (Err((error, 3)), sorted(3)));
    }
    assert_eq!(burst(&frames[..8]), (Ok(()), sorted(8)), "a buffer was lost");
    sender.reclaim();
    assert!(sender.is_idle());
    rig.finish(sender);
}

/// A full ring keeps its buffers in their entries, and one with a gap posts them anew.
#[test]
fn frames_arrive_whole_lap_after_lap_whether_or_not_the_ring_is_full() {
    for entries in [8, 7] {
        let rig = Rig::new(Profile::Cx6dx);
        let (mut receiver, mut kept) = (rig.receiver(entries), Vec::new());
        for round in 0..20 {
            let frames: Vec<_> = (0..5).map(|at| plain(CARD, 64, round * 5 + at)).collect();
            frames.iter().for_each(|frame| rig.inject(frame));
            match round {
                6 => assert_eq!(receiver.take(1, |buffer, _| kept.push(buffer)), 1),
                13 => receiver.recycle(kept.pop().unwrap()).unwrap(),
                _ => {}
            }
            let arrived: Vec<_> = drain(&mut receiver).into_iter().map(|frame| frame.0).collect();
            assert_eq!(arrived, frames[usize::from(round == 6)..]);
            assert!(kept.iter().all(|buffer| **buffer == plain(CARD, 64, 30)));
        }
        rig.finish(receiver);
    }
}

#[test]
fn a_burst_that_panics_is_not_counted_among_the_frames_after_it() {
    let rig = Rig::new(with(Profile::Cx6dx, &["pad_tx_eth_packet=0"]));
    let mut sender = rig.sender(8, 64);
    let (frame, mut left) = (plain(PEER, 64, 0), 0..4);
    let fill = |bytes: &mut [u8]| left.next().map(|_| bytes.copy_from_slice(&frame)).unwrap();
    let burst = AssertUnwindSafe(|| sender.push_burst([64; 5], Offloads::default(), fill));
    assert!(catch_unwind(burst).is_err());

    // Each of these takes two of the blocks that the burst had written.
    let short = plain(PEER, 42, 1);
    (0..2).for_each(|_| push(&mut sender, &short).unwrap());
    sender.flush();
    assert_eq!((rig.sent(), sender.reclaim()), (vec![padded(&short); 2], 2));
    rig.finish(sender);
}

#[test]
fn a_receiver_whose_host_panics_keeps_all_its_buffers() {
    let frames: Vec<_> = (0..4).map(|seed| plain(CARD, 64, seed)).collect();
    for good in 0..frames.len() {
        let rig = Rig::new(Profile::Cx6dx);
        let mut receiver = rig.receiver(4);
        frames.iter().for_each(|frame| rig.inject(frame));
        let mut left = 0..good;
        let receive = AssertUnwindSafe(|| receiver.receive(4, |_, _| _ = left.next().unwrap()));
        assert!(catch_unwind(receive).is_err());

        // The frames behind the panic are lost, and the next one may be too.
        drain(&mut receiver);
        rig.deliver(&mut receiver, &frames[0]);
        frames.iter().for_each(|frame| rig.inject(frame));
        let arrived: Vec<_> = drain(&mut receiver).into_iter().map(|frame| frame.0).collect();
        assert_eq!(arrived, frames, "after {good} good frames");
        rig.finish(receiver);
    }
}
