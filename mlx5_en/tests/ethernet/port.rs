//! The link and the counters.

use std::task::Poll;
use std::time::Duration;

use mlx5_core::{Device, Platform};
use mlx5_en::*;
use mlx5_ifc::{Layout, RegisterId, access_register_in, access_register_out, ptys_reg};
use mlx5_sim::{Action, Fault, Profile, Sim};

use crate::frames::*;
use crate::rig::*;

#[test]
fn the_link_reports_its_speed_and_its_changes() {
    for (profile, mbps) in [(Profile::Cx4lx, 25_000), (Profile::Cx6dx, 100_000)] {
        let rig = Rig::new(profile);
        let changes = || {
            let events = std::iter::from_fn(|| rig.device.next_event());
            events.filter_map(|event| rig.ethernet.handle_event(&event).unwrap()).last()
        };
        let up = Link { up: true, mbps: Some(mbps) };
        assert_eq!(rig.ethernet.link(), Ok(up));
        rig.sim.card(|card| card.set_carrier(false));
        assert_eq!(changes(), Some(Link { up: false, mbps: None }));
        rig.sim.card(|card| card.set_carrier(true));
        assert_eq!([changes(), changes()], [Some(up), None]);
        rig.finish(());
    }
}

#[test]
fn the_fastest_speeds_are_only_in_the_extended_fields() {
    let rig = Rig::new(Profile::Cx6dx);
    for (mode, mbps) in [(12, Some(200_000)), (16, Some(400_000)), (31, None)] {
        let answer = move |input: &[u8]| {
            if access_register_in::view(input).unwrap().register_id() != RegisterId::PTYS.0 {
                return Action::Pass;
            }
            let mut modes = ptys_reg::new();
            modes.set_ext_eth_proto_oper(1 << mode);
            modes.set_eth_proto_oper(1 << 20);
            Action::Reply([access_register_out::new().as_ref(), modes.as_ref()].concat())
        };
        rig.sim.card(|card| card.intercept(answer));
        assert_eq!(rig.ethernet.link(), Ok(Link { up: true, mbps }));
    }
    rig.behave();
    rig.finish(());
}

#[test]
fn an_infiniband_port_is_refused() {
    let device = Device::open(Sim::new(Profile::Ib), &Default::default()).unwrap();
    let refused = Ethernet::open(&device, &Config::default()).err().unwrap().to_string();
    assert_eq!(refused, "the card does not support Ethernet while its port is in InfiniBand mode");
    device.close().unwrap();
}

#[test]
fn reading_counters_ends_when_no_command_slot_comes_free() {
    use mlx5_ifc::{Command, Layout, nop_in};

    let rig = Rig::new(Profile::Cx6dx);
    let mut reader = rig.ethernet.counter_reader().unwrap();
    let nop = || rig.device.submit(nop_in::request().as_ref(), nop_in::BYTES).ok();
    let slots: Vec<_> = std::iter::from_fn(nop).collect();
    assert_eq!(reader.read().err(), Some(mlx5_core::Error::Busy));
    drop(slots);
    assert!(reader.read().is_ok());
    rig.finish(reader);
}

#[test]
fn reading_counters_answers_page_requests() {
    let rig = Rig::new(Profile::Cx6dx);
    let mut reader = rig.ethernet.counter_reader().unwrap();
    rig.sim.inject(Fault::Delay(Duration::from_millis(5)));
    rig.sim.card(|card| card.request_pages(9));
    reader.read().unwrap();
    assert_eq!(rig.sim.snapshot().pages_wanted, 0);
    rig.finish(reader);
}

#[test]
fn counters_arrive_without_a_wait_and_port_bytes_include_the_checksum() {
    let rig = Rig::new(Profile::Cx6dx);
    let mut sender = rig.ethernet.sender(&SenderConfig::default()).unwrap();
    let (receiver, mut reader) = (rig.receiver(4), rig.ethernet.counter_reader().unwrap());
    rig.send(&mut sender, &tagged(&plain(Mac::BROADCAST, 196, 0), 0xa001), Offloads::default())
        .unwrap();
    (0..6).for_each(|seed| rig.inject(&plain(CARD, 100, seed)));
    rig.inject(&plain(CARD, 2000, 0));

    rig.sim.card(|card| card.intercept(|_| Action::Delay(Duration::from_millis(1))));
    let (allocations, mut polls) = (rig.sim.allocation_count(), 0);
    let counters = loop {
        let now = rig.sim.now();
        let outcome = reader.poll();
        assert_eq!(rig.sim.now(), now, "the reader waited");
        if let Poll::Ready(counters) = outcome {
            break counters.unwrap().clone();
        }
        polls += 1;
        rig.sim.advance(Duration::from_millis(1));
    };
    assert_eq!((polls, rig.sim.allocation_count()), (12, allocations));
    assert_eq!(counters.port_received.wire, Count { frames: 6, bytes: 6 * 104 });
    assert_eq!(counters.port_sent.wire, Count { frames: 1, bytes: 204 });
    assert_eq!(counters.priorities.map(|priority| priority.sent.frames), [0, 0, 0, 0, 0, 1, 0, 0]);
    assert_eq!(counters.priorities[0].received.frames, 6);
    assert_eq!((counters.received.unicast.frames, counters.sent.broadcast.frames), (6, 1));
    assert_eq!((counters.out_of_buffer, counters.too_long), (2, 1));

    // A group that firmware refuses costs only itself.
    rig.inject(&plain(CARD, 100, 0));
    refuse_command(&rig.sim, 1);
    assert_eq!(reader.read().unwrap().out_of_buffer, 3);
    rig.behave();
    rig.finish((sender, receiver, reader));
}

#[test]
fn a_dead_pci_link_fails_calls_and_ends_the_queues() {
    let rig = Rig::new(Profile::Cx6dx);
    let (mut sender, mut receiver) = (rig.sender(4, 64), rig.receiver(4));
    rig.sim.set_pci_link(false);
    assert_eq!(rig.ethernet.link(), Err(mlx5_core::Error::Gone));
    let outcomes =
        [(); 5].map(|()| rig.send(&mut sender, &plain(PEER, 64, 0), Offloads::default()));
    assert_eq!(outcomes[4], Err(SendError::Full));
    assert_eq!(drain(&mut receiver), []);
    assert_eq!((sender.destroy(), receiver.destroy()), (Ok(()), Ok(())));
    rig.sim.set_pci_link(true);
    rig.finish(());
}
