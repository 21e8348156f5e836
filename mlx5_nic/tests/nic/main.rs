//! A kernel's interface against the simulated card.

mod rig;

use std::time::Duration;

use mlx5_core::ifc::{Opcode, Status};
use mlx5_core::{Errno, Error, Event, Platform};
use mlx5_en::{Filter, Mac, SendError};
use mlx5_nic::{Passed, Room, SelfTestError};
use mlx5_sim::{Fault, Injection, Profile, Sim, Trust};
use rig::{CHANNELS, Rig, frame};

const OTHER: [u8; 6] = [2, 0, 0, 0, 0, 9];

#[test]
fn frames_flow_while_the_interface_is_up() {
    for profile in [Profile::Cx6dx, Profile::Cx4lx] {
        let rig = Rig::up(profile);
        (0..40).for_each(|_| rig.assert_working());
        assert_eq!(rig.nic.totals().rx_packets, 80);
        assert_eq!(rig.statistic("tx1_packets"), 40);
        assert_eq!(rig.statistic("tx_packets_phy"), 80);

        rig.nic.down();
        assert!(!rig.seen().link);
        assert_eq!(rig.transmit(0, &frame(OTHER, 60)), Err(SendError::NotWorking));
        assert_eq!(rig.nic.totals().tx_dropped, 1);
        rig.nic.up().unwrap();
        rig.settle();
        rig.assert_working();
        assert_eq!(rig.seen().log, [""; 0]);
        rig.remove();
    }
}

#[test]
fn a_queue_says_that_it_is_full_before_it_refuses_a_frame() {
    let rig = Rig::up(Profile::Cx6dx);
    while rig.transmit(0, &frame(OTHER, 60)).unwrap() == Room::Left {}
    assert_eq!(rig.statistic("tx_queue_stopped"), 1);
    rig.settle();
    assert_eq!(rig.transmit(0, &frame(OTHER, 60)), Ok(Room::Left));
    rig.remove();
}

#[test]
fn settings_change_while_it_runs_and_bad_ones_change_nothing() {
    let rig = Rig::up(Profile::Cx6dx);
    rig.change(|it| (it.mtu, it.channels, it.mac, it.receive_queue) = (9000, 1, OTHER, 100))
        .unwrap();
    rig.assert_working();
    let good = rig.nic.settings();
    assert_eq!(good.receive_queue, 128);

    let errno = |edit| rig.change(edit).unwrap_err().errno();
    let bad: [fn(&mut mlx5_nic::Settings); 5] = [
        |it| it.channels = CHANNELS + 1,
        |it| it.send_queue = 63,
        |it| it.receive_us = 4096,
        |it| it.mtu = 60_000,
        |it| it.mac = [1; 6],
    ];
    assert_eq!(
        bad.map(errno),
        [Errno::ERANGE, Errno::ERANGE, Errno::ERANGE, Errno::ERANGE, Errno::EINVAL]
    );
    rig.sim.inject(Injection::from(Fault::Refuse(Status::NO_RESOURCES)).on(Opcode::CREATE_SQ));
    assert_eq!(errno(|it| it.mtu = 1500), Errno::EAGAIN);
    rig.settle();
    assert_eq!(rig.nic.settings(), good);
    rig.assert_working();
    rig.remove();
}

#[test]
fn queues_that_end_first_get_a_moment_to_send_their_frames() {
    // Each frame takes 1 ms at the first rate, and 1 s at the second.
    for (kbps, sent) in [(8000, 5), (8, 1)] {
        let rig = Rig::up(Profile::Cx6dx);
        rig.pace_first_channel(kbps);
        (0..5).for_each(|_| _ = rig.transmit(0, &frame(OTHER, 1000)).unwrap());
        assert_eq!(rig.statistic("tx_packets_phy"), 1);
        let start = rig.sim.now();
        rig.change(|it| it.mtu = 2000).unwrap();
        assert!(rig.sim.now() - start < Duration::from_millis(100));
        let counts = ["tx_packets_phy", "tx_queue_dropped"].map(|name| rig.statistic(name));
        assert_eq!(counts, [sent, 5 - sent]);
        rig.set_rate(0);
        rig.remove();
    }
}

#[test]
fn more_addresses_than_the_card_holds_widen_the_filter() {
    let rig = Rig::up(Profile::Cx6dx);
    let groups = Vec::from_iter((0..5000).map(|group| Mac::from_bits(1 << 40 | group)));
    for (count, accepted) in [(10, false), (5000, true), (10, false)] {
        rig.nic.set_filter(&Filter { multicast: &groups[..count], ..Filter::default() }).unwrap();
        assert!(rig.receives(groups[9].0, 60) && !rig.receives(OTHER, 60));
        assert_eq!(rig.receives(groups[4999].0, 60), accepted);
    }
    rig.remove();
}

fn table(dscp: usize, priorities: u8) -> [u8; 64] {
    std::array::from_fn(|index| if index == dscp { priorities } else { 0 })
}

#[test]
fn the_dscp_table_sets_the_map_and_the_trust() {
    let rig = Rig::up(Profile::Cx6dx);
    for (priorities, trust, priority) in [(0b10_0100, Trust::Dscp, 5), (0, Trust::Pcp, 1)] {
        rig.nic.set_dscp_table(&table(10, priorities)).unwrap();
        let port = rig.sim.snapshot().port;
        assert_eq!(
            (port.trust, port.dscp_to_prio[10], port.dscp_to_prio[63]),
            (trust, priority, 7)
        );
    }
    rig.remove();
}

#[test]
fn a_card_that_dies_comes_back_with_its_settings() {
    for fault in [Fault::Fatal(1), Fault::Reset, Fault::EqOverrun] {
        let rig = Rig::up(Profile::Cx6dx);
        rig.change(|it| (it.mtu, it.receive_us) = (4000, 77)).unwrap();
        rig.nic.set_filter(&Filter { unicast: &[Mac(OTHER)], ..Filter::default() }).unwrap();
        rig.nic.set_dscp_table(&table(10, 1 << 5)).unwrap();
        rig.sim.inject(fault);
        rig.transmit(0, &frame(OTHER, 60)).unwrap();
        rig.service();

        assert_eq!(rig.statistic("card_recoveries"), 1);
        assert_eq!(rig.seen().events.iter().filter(|&&it| it == Event::Failed).count(), 1);
        rig.assert_working();
        assert!(rig.receives(OTHER, 60));
        let card = rig.sim.snapshot();
        assert_eq!((card.port.trust, card.port.dscp_to_prio[10]), (Trust::Dscp, 5));
        assert!(card.cqs.iter().any(|cq| cq.period == 77));
        assert_eq!(rig.seen().log.last().unwrap(), "the card has recovered");
        rig.remove();
    }
}

#[test]
fn no_call_keeps_a_dead_card_from_its_recovery() {
    let calls: [fn(&Rig); 7] = [
        |rig| _ = rig.statistic("rx_packets_phy"),
        |rig| _ = rig.change(|it| it.mtu = 2000),
        |rig| _ = rig.change(|it| it.receive_us = 5),
        |rig| _ = rig.nic.set_filter(&Filter { unicast: &[Mac(OTHER)], ..Filter::default() }),
        |rig| _ = rig.nic.set_dscp_table(&table(10, 1 << 5)),
        |rig| _ = rig.nic.function().self_test(0),
        |rig| rig.nic.down(),
    ];
    for fault in [Fault::Fatal(1), Fault::Reset, Fault::PciDown] {
        for (index, call) in calls.iter().enumerate() {
            let rig = Rig::up(Profile::Cx6dx);
            rig.sim.inject(fault);
            let start = rig.sim.now();
            call(&rig);
            let waited = rig.sim.now() - start;
            assert!(
                waited < Duration::from_secs(1),
                "call {index} took {waited:?} after {fault:?}"
            );
            rig.sim.inject(Fault::PciUp);
            rig.service();
            rig.nic.up().unwrap();
            rig.settle();
            rig.assert_working();
            rig.remove();
        }
    }
}

#[test]
fn a_card_that_is_gone_is_waited_for_and_complained_about_once() {
    let rig = Rig::up(Profile::Cx6dx);
    rig.sim.inject(Fault::PciDown);
    rig.service();
    let complaints = rig.seen().log.len();
    (0..3).for_each(|_| rig.service());
    assert!(!rig.seen().link);
    assert_eq!(rig.seen().log.len(), complaints);
    rig.sim.inject(Fault::PciUp);
    rig.service();
    rig.assert_working();
    rig.remove();
}

#[test]
fn buffers_stay_with_a_card_that_cannot_be_reset() {
    let rig = Rig::up(Profile::Cx6dx);
    rig.sim.set_reset_works(false);
    rig.sim.inject(Fault::Hang);
    let lent = rig.sim.live_dma_buffers();
    while rig.seen().link {
        rig.service();
    }
    assert_eq!(rig.sim.live_dma_buffers(), lent);
    rig.sim.set_reset_works(true);
    rig.service();
    rig.assert_working();
    rig.remove();
}

#[test]
fn queues_that_break_or_stall_are_made_anew() {
    let rig = Rig::up(Profile::Cx6dx);
    rig.sim.inject(Fault::CqOverrun);
    assert!(!rig.receives(rig.nic.settings().mac, 60));
    (0..2).for_each(|_| rig.service());
    rig.assert_working();
    rig.nic.transmit_timed_out(1);
    rig.service();
    rig.assert_working();
    assert_eq!(rig.seen().log, ["a queue has stalled; making them anew"; 2]);
    rig.remove();
}

#[test]
fn the_self_test_passes_beside_ethernet_and_can_fail() {
    let rig = Rig::up(Profile::Cx6dx);
    rig.nic.set_dscp_table(&table(26, 1 << 4)).unwrap();
    let (function, objects) = (rig.nic.function().clone(), rig.sim.snapshot().objects);
    assert_eq!(function.self_test(106), Ok(Passed { traffic_class: 106, priority: 4 }));
    rig.sim.inject(Fault::CqOverrun);
    assert!(matches!(function.self_test(0), Err(SelfTestError::Driver(Error::Stalled(_)))));
    assert_eq!(rig.sim.snapshot().objects, objects);
    rig.assert_working();
    drop(function);
    rig.remove();
}

/// Fails every `stride`th allocation of `step` in turn, and then sees that it works and that nothing has leaked.
fn sweep(stride: usize, step: impl Fn(&Rig) -> bool) {
    let small = || {
        let rig = Rig::probe(&Sim::new(Profile::Cx6dx)).unwrap();
        rig.start(1).map(|()| rig).unwrap()
    };
    let rig = small();
    let first = rig.sim.allocation_count();
    assert!(step(&rig));
    // One receive buffer is like the next.
    let alike = Vec::from_iter(rig.seen().buffers.iter().copied().filter(|it| it % 16 != 0));
    for allocation in
        (first..rig.sim.allocation_count()).filter(|it| !alike.contains(it)).step_by(stride)
    {
        let rig = small();
        rig.sim.fail_allocation(allocation - first);
        let passed = step(&rig);
        rig.sim.fail_allocations(0, 0);
        rig.service();
        assert!(passed || step(&rig), "after allocation {allocation}");
        rig.assert_working();
        rig.remove();
    }
}

#[test]
fn a_probe_without_memory_unwinds() {
    for skip in 0.. {
        let sim = Sim::new(Profile::Cx6dx);
        sim.fail_allocation(skip);
        let Ok(rig) = Rig::probe(&sim) else {
            sim.assert_clean();
            continue;
        };
        let reached = rig.nic.start().is_err() || sim.allocation_count() > skip;
        sim.fail_allocations(0, 0);
        rig.remove();
        if !reached {
            return assert!(skip > 100);
        }
    }
}

#[test]
fn a_change_without_memory_unwinds() {
    sweep(1, |rig| rig.change(|it| it.mtu = 2000).is_ok());
    sweep(1, |rig| {
        rig.nic.set_filter(&Filter { unicast: &[Mac(OTHER)], ..Filter::default() }).is_ok()
    });
}

#[test]
fn a_self_test_without_memory_unwinds() {
    sweep(1, |rig| rig.nic.function().self_test(0).is_ok());
}

#[test]
fn a_recovery_without_memory_is_tried_again() {
    // It is a probe and a change, whose every allocation the tests above fail.
    sweep(11, |rig| {
        rig.sim.inject(Fault::Fatal(1));
        rig.service();
        true
    });
}
