//! Queues in error.

use std::time::Duration;

use mlx5_core::{Error, Event, Platform};
use mlx5_en::*;
use mlx5_ifc::{Opcode, Status};
use mlx5_sim::{Action, Fault, Profile, QueueState, Sim};

use crate::frames::*;
use crate::rig::*;

fn fail_sender(rig: &Rig) {
    let queue = rig.sim.snapshot().sqs[0].number;
    assert!(rig.sim.card(|card| card.fail_next_request(queue)));
}

fn fail_receiver(rig: &Rig) {
    let queues = rig.sim.snapshot().rqs;
    let queue = queues.iter().find(|queue| queue.state == QueueState::Ready).unwrap().number;
    assert!(rig.sim.card(|card| card.fail_next_request(queue)));
}

fn assert_both_work(rig: &Rig, sender: &mut Sender<Sim>, receiver: &mut Receiver<Sim>) {
    assert_eq!((sender.health(), receiver.health()), (Health::Working, Health::Working));
    // More than a lap of each ring, with every buffer in use.
    for round in 0..5 {
        let frames: Vec<_> = (0..8).map(|seed| plain(PEER, 100 + round, seed)).collect();
        frames.iter().for_each(|frame| push(sender, frame).unwrap());
        sender.flush();
        assert_eq!(rig.sent(), frames);
        (0..8).for_each(|seed| rig.inject(&plain(CARD, 100, seed)));
        let frames = drain(receiver).into_iter().map(|(frame, _)| frame);
        assert!(frames.eq((0..8).map(|seed| plain(CARD, 100, seed))));
    }
}

/// Fails both queues, with a good frame before and two behind the one that fails.
fn fail_both(rig: &Rig, sender: &mut Sender<Sim>) {
    rig.send(sender, &plain(PEER, 64, 0), Offloads::default()).unwrap();
    rig.inject(&plain(CARD, 64, 0));
    fail_sender(rig);
    fail_receiver(rig);
    for seed in 0..3 {
        push(sender, &plain(PEER, 64, seed)).unwrap();
        rig.inject(&plain(CARD, 64, seed));
    }
    sender.flush();
}

#[test]
fn queues_recover_while_they_are_polled_and_nothing_sleeps() {
    for profile in PROFILES {
        let rig = Rig::new(profile);
        let (mut sender, mut receiver) = (rig.sender(8, 256), rig.receiver(8));
        fail_both(&rig, &mut sender);
        rig.sim.card(|card| card.intercept(|_| Action::Delay(Duration::from_millis(1))));
        let (allocations, mut frames, mut rounds) = (rig.sim.allocation_count(), 0, 0);
        loop {
            let now = rig.sim.now();
            sender.reclaim();
            frames += drain(&mut receiver).len();
            assert_eq!(rig.sim.now(), now, "something waited");
            let Some(pause) = sender.arm().max(receiver.arm()) else { break };
            if rounds == 0 {
                assert_eq!(push(&mut sender, &plain(PEER, 64, 0)), Err(SendError::NotWorking));
            }
            rig.sim.advance(pause);
            rounds += 1;
            assert!(rounds < 100);
        }
        assert_eq!((frames, rig.sent().len()), (1, 0));
        assert_eq!(rig.sim.allocation_count(), allocations);
        let (sent, received) = (sender.stats(), receiver.stats());
        assert_eq!([sent.faults, sent.restarts, received.faults, received.restarts], [3, 1, 1, 1]);
        assert_both_work(&rig, &mut sender, &mut receiver);
        rig.behave();
        rig.finish((sender, receiver));
    }
}

#[test]
fn a_frame_beyond_the_buffers_stops_reception_only_until_the_next_poll() {
    let rig = Rig::new(Profile::Cx4lx);
    let (mut sender, mut receiver) = (rig.sender(8, 256), rig.receiver(8));
    // Something else raises the port's MTU.
    rig.device.set_mtu(9000).unwrap();
    assert_eq!(rig.deliver(&mut receiver, &plain(CARD, 4000, 0)), None);
    assert_eq!(receiver.stats().restarts, 1);
    assert_both_work(&rig, &mut sender, &mut receiver);
    rig.finish((sender, receiver));
}

#[test]
fn a_step_that_firmware_refuses_is_tried_again_after_a_pause() {
    for refused in 0..6 {
        let rig = Rig::new(Profile::Cx6dx);
        let (mut sender, mut receiver) = (rig.sender(8, 256), rig.receiver(8));
        fail_both(&rig, &mut sender);
        refuse_command(&rig.sim, refused);
        for _ in 0..10 {
            sender.reclaim();
            drain(&mut receiver);
        }
        let pause = sender.arm().max(receiver.arm()).unwrap();
        assert!(pause > Duration::from_millis(50));
        rig.sim.advance(pause);
        sender.reclaim();
        drain(&mut receiver);
        assert_both_work(&rig, &mut sender, &mut receiver);
        rig.behave();
        rig.finish((sender, receiver));
    }
}

#[test]
fn after_a_timeout_the_queue_is_broken_and_keeps_what_the_card_may_use() {
    let rig = Rig::new(Profile::Cx6dx);
    let mut receiver = rig.receiver(8);
    let hold = |input: &[u8]| match Opcode::of(input) {
        Some(Opcode::MODIFY_RQ) => Action::Hold,
        _ => Action::Pass,
    };
    rig.sim.card(|card| card.intercept(hold));
    rig.ethernet.restart(receiver.id()).unwrap();
    drain(&mut receiver);
    rig.sim.advance(Duration::from_secs(61));
    drain(&mut receiver);
    assert_eq!(receiver.health(), Health::Broken(Error::Timeout(Opcode::MODIFY_RQ)));

    // The reset has not happened, so the card still fills the buffers that it had.
    assert!(rig.deliver(&mut receiver, &plain(CARD, 64, 0)).is_some());
    rig.sim.card(|card| card.release(card.held_commands()[0].0));
    assert_eq!((drain(&mut receiver), receiver.arm()), (vec![], None));
    receiver.destroy().unwrap();
    rig.finish(());
}

#[test]
fn a_queue_is_destroyed_only_after_its_last_command() {
    let rig = Rig::new(Profile::Cx6dx);
    let (mut sender, mut receiver) = (rig.sender(8, 256), rig.receiver(8));
    fail_both(&rig, &mut sender);
    let slow = |input: &[u8]| match Opcode::of(input) {
        Some(Opcode::MODIFY_SQ | Opcode::MODIFY_RQ) => Action::Delay(Duration::from_millis(20)),
        _ => Action::Pass,
    };
    rig.sim.card(|card| card.intercept(slow));
    sender.reclaim();
    drain(&mut receiver);
    assert_eq!((sender.health(), receiver.health()), (Health::Recovering, Health::Recovering));
    sender.destroy().unwrap();
    receiver.destroy().unwrap();
    rig.sim.advance(Duration::from_secs(1));
    rig.finish(());
}

#[test]
fn the_wait_for_that_command_ends_when_the_card_dies() {
    let rig = Rig::new(Profile::Cx6dx);
    let mut sender = rig.sender(8, 256);
    fail_sender(&rig);
    push(&mut sender, &plain(PEER, 64, 0)).unwrap();
    sender.flush();
    rig.sim.inject(Fault::Hold);
    sender.reclaim();
    assert_eq!(sender.health(), Health::Recovering);
    rig.sim.inject(Fault::Fatal(1));
    let start = rig.sim.now();
    sender.destroy().unwrap();
    assert!(rig.sim.now() - start < Duration::from_secs(1));
    rig.finish(());
}

#[test]
fn a_false_alarm_loses_nothing_and_a_restart_on_request_works() {
    let rig = Rig::new(Profile::Cx6dx);
    let (mut sender, mut receiver) = (rig.sender(8, 256), rig.receiver(8));
    push(&mut sender, &plain(PEER, 64, 0)).unwrap();
    rig.ethernet.handle_event(&Event::Lost).unwrap();
    sender.reclaim();
    sender.flush();
    assert_eq!(rig.sent().len(), 1);
    assert!(rig.deliver(&mut receiver, &plain(CARD, 64, 0)).is_some());
    assert_eq!((sender.stats().restarts, receiver.stats().restarts), (0, 0));

    sender.ids().chain([receiver.id()]).for_each(|id| rig.ethernet.restart(id).unwrap());
    sender.reclaim();
    drain(&mut receiver);
    assert_eq!((sender.stats().restarts, receiver.stats().restarts), (1, 1));
    assert_both_work(&rig, &mut sender, &mut receiver);

    let cq = rig.sim.snapshot().cqs.last().unwrap().number;
    rig.ethernet.handle_event(&Event::CqError { cq, syndrome: 2 }).unwrap();
    drain(&mut receiver);
    assert!(matches!(receiver.health(), Health::Broken(_)));
    rig.finish((sender, receiver));
}

#[test]
fn a_queue_that_the_card_will_not_destroy_keeps_its_memory() {
    let rig = Rig::new(Profile::Cx6dx);
    let receiver = rig.receiver(8);
    let refuse = |input: &[u8]| match Opcode::of(input) {
        Some(Opcode::DESTROY_RQ | Opcode::MODIFY_RQT) => Action::Fail(Status::RESOURCE_BUSY, 1),
        _ => Action::Pass,
    };
    rig.sim.card(|card| card.intercept(refuse));
    assert!(receiver.destroy().is_err());
    (0..8).for_each(|seed| rig.inject(&plain(CARD, 64, seed)));
    assert_eq!(rig.sim.snapshot().cqs.last().unwrap().completions, 8);
    rig.behave();
    rig.ethernet.maintain().unwrap();
    assert_eq!(rig.sim.snapshot().rqs.len(), 1);
    rig.finish(());
}
