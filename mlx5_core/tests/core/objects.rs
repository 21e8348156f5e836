use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use mlx5_core::dma::DmaBuffer;
use mlx5_core::ifc::{Opcode, Status};
use mlx5_core::queue::{Cq, CqConfig, CqeSize, Eq};
use mlx5_core::{Access, Error, Event, Mkey, Pd, PortChange};
use mlx5_sim::{Action, ObjectKind};

use crate::*;

#[test]
fn objects_are_made_and_destroyed() {
    let (sim, device) = open();
    let pd = Pd::allocate(&device).unwrap();
    let buffer = DmaBuffer::new(device.bus(), 3 << 20).unwrap();
    let keys = [Mkey::physical(&pd), Mkey::for_buffer(&pd, &buffer, Access::LOCAL_WRITE)]
        .map(Result::unwrap);
    assert_eq!(keys.each_ref().map(|key| key.key() & 0xff == 0), [true, false]);
    let eq = Eq::create(&device, 16, 1).unwrap();
    let cq = Cq::create(&eq, &CqConfig { entries: 1000, entry_size: CqeSize::Bytes128 }).unwrap();
    let on_card = sim.snapshot().cqs[0];
    assert_eq!((on_card.number, on_card.entries, on_card.entry_bytes), (cq.number(), 1024, 128));

    cq.destroy().unwrap();
    eq.destroy().unwrap();
    keys.into_iter().for_each(|key| key.destroy().unwrap());
    pd.destroy().unwrap();
    drop(buffer);
    close(&sim, device);
}

#[test]
fn a_dropped_object_keeps_its_memory_until_the_device_destroys_it() {
    let (sim, device) = open();
    let buffers = sim.live_dma_buffers();
    let eq = Eq::create(&device, 16, 1).unwrap();
    let cq = Cq::create(&eq, &CqConfig::new(8)).unwrap();
    let lent = sim.live_dma_buffers();
    // In the wrong order, too.
    drop((eq, cq));
    assert_eq!((sim.snapshot().count(ObjectKind::Cq), sim.live_dma_buffers()), (1, lent));
    device.maintain().unwrap();
    assert_eq!((sim.snapshot().count(ObjectKind::Cq), sim.live_dma_buffers()), (0, buffers));
    assert_eq!(sim.snapshot().failed_commands, []);
    close(&sim, device);
}

#[test]
fn an_object_in_use_is_destroyed_after_its_user() {
    let (sim, device) = open();
    let pd = Pd::allocate(&device).unwrap();
    let key = Mkey::physical(&pd).unwrap();
    assert!(matches!(pd.destroy(), Err(Error::Refused(_))));
    key.destroy().unwrap();
    close(&sim, device);
}

#[test]
fn a_ring_whose_command_timed_out_stays_allocated_until_the_card_stops() {
    for opcode in [Opcode::CREATE_EQ, Opcode::DESTROY_EQ] {
        let (sim, device) = open_with(Profile::Cx6dx, &with_interrupts());
        let buffers = sim.live_dma_buffers();
        intercept(&sim, opcode, Action::Hold);
        assert_eq!(Eq::create(&device, 16, 1).and_then(Eq::destroy), Err(Error::Timeout(opcode)));
        stop_intercepting(&sim);
        release_held(&sim);
        device.maintain().unwrap();
        assert_eq!(sim.live_dma_buffers(), buffers + 1);

        let _ = device.close();
        sim.clear_interrupt_handler();
        drop(device);
        assert_eq!((sim.live_dma_buffers(), sim.live_allocations()), (0, 0));
    }
}

#[test]
fn a_refused_ring_is_freed_at_once() {
    let (sim, device) = open();
    let buffers = sim.live_dma_buffers();
    intercept(&sim, Opcode::CREATE_EQ, Action::Fail(Status::NO_RESOURCES, 1));
    assert_eq!(Eq::create(&device, 16, 1).err().unwrap().status(), Some(Status::NO_RESOURCES));
    assert_eq!(sim.live_dma_buffers(), buffers);
    close(&sim, device);
}

#[test]
fn an_object_can_outlive_its_device() {
    let (sim, device) = open();
    let eq = Eq::create(&device, 16, 1).unwrap();
    let mut cq = Cq::create(&eq, &CqConfig::new(8)).unwrap();
    let _ = device.close();
    assert_eq!(cq.poll(8, |_| ()), 0);
    assert_eq!((cq.resize(100), cq.destroy()), (Err(Error::Closed), Ok(())));
    drop((eq, device));
    assert_eq!((sim.live_dma_buffers(), sim.live_allocations()), (0, 0));
}

#[test]
fn bad_sizes_and_foreign_memory_are_refused_before_any_command() {
    let ((sim, device), (other_sim, other)) = (open(), open());
    let (pd, eq) = (Pd::allocate(&device).unwrap(), Eq::create(&device, 1, 1).unwrap());
    let message = Cq::create(&eq, &CqConfig::new(1 << 22)).err().unwrap().to_string();
    assert_eq!(message, "the size of a CQ must be 1 to 4194303, not 4194304");
    let foreign = DmaBuffer::new(other.bus(), 4096).unwrap();
    assert!(matches!(Mkey::for_buffer(&pd, &foreign, Access::NONE), Err(Error::Invalid(_))));
    let own = DmaBuffer::new(device.bus(), 4096).unwrap();
    assert!(matches!(Mkey::for_buffer(&pd, &own, Access::REMOTE_WRITE), Err(Error::Invalid(_))));
    assert_eq!(sim.snapshot().failed_commands, []);
    drop((pd, eq, foreign, own));
    close(&sim, device);
    close(&other_sim, other);
}

#[test]
fn port_events_wait_their_turn_and_an_overflow_is_reported() {
    let (sim, device) = open_with(Profile::Cx6dx, &with_interrupts());
    device.set_port_enabled(true).unwrap();
    sim.card(|card| card.set_carrier(true));
    while device.next_event().is_some() {}

    for up in [false, true].repeat(600) {
        sim.card(|card| card.set_carrier(up));
    }
    let events: Vec<_> = std::iter::from_fn(|| device.next_event()).collect();
    assert_eq!(events[..2], [Event::Port(PortChange::Down), Event::Port(PortChange::Active)]);
    assert_eq!((events.len(), events.last()), (1025, Some(&Event::Lost)));
    close(&sim, device);
}

#[test]
fn threads_that_maintain_together_still_end_users_first() {
    let (sim, device) = open();
    let eq = Eq::create(&device, 16, 1).unwrap();
    drop([(); 2].map(|()| Cq::create(&eq, &CqConfig::new(8)).unwrap()));
    let (tell, has_begun) = mpsc::channel();
    let slow = move |input: &[u8]| match Opcode::of(input) {
        Some(Opcode::DESTROY_CQ) if tell.send(()).is_ok() => {
            Action::Delay(Duration::from_millis(5))
        }
        _ => Action::Pass,
    };
    sim.card(|card| card.intercept(slow));
    thread::scope(|scope| {
        let first = scope.spawn(|| device.maintain());
        has_begun.recv().unwrap();
        drop(eq);
        assert_eq!((device.maintain(), first.join().unwrap()), (Ok(()), Ok(())));
    });
    close(&sim, device);
}
