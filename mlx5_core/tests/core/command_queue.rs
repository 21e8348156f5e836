use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use mlx5_core::ifc::zerocopy::IntoBytes;
use mlx5_core::ifc::{
    Command, Layout, Opcode, Status, destroy_cq_in, nop_in, query_hca_cap_in, query_hca_cap_out,
};
use mlx5_core::{Commands, Config, Device, Error, Firmware, Pd, Pending, Platform, Traced};
use mlx5_sim::{Action, DeliveryError, Fault, Profile, Sim};

use crate::*;

const MINUTE: Duration = Duration::from_secs(60);

fn submit_nop(device: &Device<Sim>) -> Result<Pending<Sim>, Error> {
    device.submit(nop_in::request().as_bytes(), 16)
}

fn poll(pending: &mut Pending<Sim>) -> Poll<Result<(), Error>> {
    pending.poll(&mut [0; 16])
}

#[test]
fn all_32_slots_work_at_once_and_complete_in_any_order() {
    let (sim, device) = open();
    intercept(&sim, Opcode::NOP, Action::Hold);
    let mut pending: Vec<_> = (0..31).map(|_| submit_nop(&device).unwrap()).collect();
    assert_eq!(submit_nop(&device).err(), Some(Error::Busy));

    // The last slot is still free for pages.
    sim.card(|card| card.log_commands());
    sim.card(|card| card.request_pages(3));
    device.maintain().unwrap();
    let given = &sim.card(|card| card.take_commands())[0];
    assert_eq!((given.opcode(), given.slot), (Opcode::MANAGE_PAGES, Some(31)));

    while let Some(mut newest) = pending.pop() {
        assert_eq!(poll(&mut newest), Poll::Pending);
        sim.card(|card| card.release(pending.len() as u8));
        assert_eq!(poll(&mut newest), Poll::Ready(Ok(())));
        assert!(matches!(poll(&mut newest), Poll::Ready(Err(Error::Invalid(_)))));
    }
    drop(pending);
    close(&sim, device);
}

#[test]
fn a_wait_lasts_until_the_reply_the_timeout_or_the_failure() {
    let (sim, device) = open();
    let cases = [
        (Fault::Delay(Duration::from_secs(3)), Ok(()), 3),
        (Fault::Delay(2 * MINUTE), Err(Error::Timeout(Opcode::NOP)), 60),
        (Fault::PciDown, Err(Error::Gone), 0),
    ];
    for (fault, outcome, seconds) in cases {
        sim.inject(fault);
        let (start, mut pending) = (sim.now(), submit_nop(&device).unwrap());
        device.wait_for(&mut pending);
        assert_eq!(poll(&mut pending), Poll::Ready(outcome));
        // One that has ended is not waited for.
        device.wait_for(&mut pending);
        assert_eq!((sim.now() - start).as_secs(), seconds);
    }
    assert_eq!(device.close(), Err(Error::Gone));
    drop(device);
    sim.inject(Fault::PciUp);
    sim.assert_clean();
}

#[test]
fn more_threads_than_slots_each_get_their_own_reply() {
    for config in [Config::default(), with_interrupts()] {
        let mut card = mlx5_sim::Config::new(Profile::Cx6dx);
        card.command_time = Duration::from_micros(50);
        let (sim, device) = open_with(card, &config);
        let allocate = || (0..5).map(|_| Pd::allocate(&device).unwrap()).collect::<Vec<_>>();
        let domains: Vec<_> = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..40).map(|_| scope.spawn(allocate)).collect();
            threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
        });
        let numbers: BTreeSet<_> = domains.iter().map(Pd::number).collect();
        assert_eq!(numbers.len(), 200);
        domains.into_iter().for_each(|domain| domain.destroy().unwrap());
        close(&sim, device);
    }
}

#[test]
fn a_late_completion_finds_its_slot_and_mailboxes_reserved() {
    let (sim, device) = open_with(Profile::Cx6dx, &with_interrupts());
    let buffers = sim.live_dma_buffers();
    intercept(&sim, Opcode::QUERY_HCA_CAP, Action::Delay(MINUTE + Duration::from_millis(13_700)));
    let mut reply = vec![0; query_hca_cap_out::BYTES];
    let start = sim.now();
    let outcome = device.call_bytes(query_hca_cap_in::request().as_bytes(), &mut reply);
    assert_eq!(outcome, Err(Error::Timeout(Opcode::QUERY_HCA_CAP)));
    assert_eq!((sim.now() - start).as_secs(), 60);

    let next_slot = || {
        sim.card(|card| card.log_commands());
        device.call(&nop_in::request()).unwrap();
        sim.card(|card| card.take_commands()).last().unwrap().slot
    };
    assert_eq!(next_slot(), Some(1));
    assert!(sim.live_dma_buffers() > buffers);
    sim.advance(Duration::from_secs(14));
    assert_eq!(next_slot(), Some(0));
    assert_eq!(sim.live_dma_buffers(), buffers);
    assert!(reply.iter().all(|&byte| byte == 0));
    close(&sim, device);
}

#[test]
fn a_command_is_timed_only_once_it_has_a_slot() {
    let (sim, device) = open_with(Profile::Cx6dx, &with_interrupts());
    intercept(&sim, Opcode::NOP, Action::Delay(Duration::from_secs(50)));
    (0..31).for_each(|_| drop(submit_nop(&device).unwrap()));
    let start = sim.now();
    device.call(&nop_in::request()).unwrap();
    assert_eq!((sim.now() - start).as_secs(), 100);
    close(&sim, device);
}

#[test]
fn a_queue_full_of_lost_commands_fails_in_bounded_time() {
    let (sim, device) = open_with(Profile::Cx6dx, &with_interrupts());
    intercept(&sim, Opcode::NOP, Action::Hold);
    (0..31).for_each(|_| drop(submit_nop(&device).unwrap()));
    assert_eq!(device.call(&nop_in::request()), Err(Error::Busy));
    release_held(&sim);
    close(&sim, device);
}

#[test]
fn a_lost_completion_event_loses_no_command() {
    let (sim, device) = open_with(Profile::Cx6dx, &with_interrupts());
    intercept(&sim, Opcode::NOP, Action::Delay(Duration::from_millis(3)));
    let time_nop = || {
        let start = sim.now();
        device.call(&nop_in::request()).unwrap();
        (sim.now() - start).as_millis()
    };
    assert_eq!(time_nop(), 3);
    sim.card(|card| card.lose_completion_events(1));
    assert!(time_nop() <= 100);
    // Far more events than the queue holds.
    stop_intercepting(&sim);
    (0..3000).for_each(|_| _ = time_nop());
    close(&sim, device);
}

#[test]
fn with_interrupts_a_waiter_sleeps_through_a_slow_command() {
    let waits = |config| {
        let (sim, device) = open_with(Profile::Cx6dx, &config);
        intercept(&sim, Opcode::NOP, Action::Delay(Duration::from_millis(90)));
        let before = sim.wait_count();
        device.call(&nop_in::request()).unwrap();
        let waits = sim.wait_count() - before;
        close(&sim, device);
        waits
    };
    let (polling, sleeping) = (waits(Config::default()), waits(with_interrupts()));
    assert!(polling >= 90 && sleeping < 10, "{polling} and {sleeping} waits");
}

#[test]
fn a_queue_that_is_dropped_leaves_the_card_the_slot_that_it_holds() {
    let sim = Sim::new(Profile::Cx6dx);
    sim.set_reset_works(false);
    intercept(&sim, Opcode::ENABLE_HCA, Action::Hold);
    assert!(Device::open(sim.clone(), &Config::default()).is_err());
    assert_eq!(sim.card(|card| card.held_commands().len()), 1);
    release_held(&sim);
    assert_eq!(sim.snapshot().violations, []);
}

#[test]
fn tokens_wrap_without_becoming_zero() {
    let (sim, device) =
        open_with(Profile::Cx6dx, &Config { signatures: true, ..Config::default() });
    let mut request = query_hca_cap_in::request();
    request.set_op_mod(1);
    let mut reply = vec![0; query_hca_cap_out::BYTES];
    sim.card(|card| card.log_commands());
    for _ in 0..300 {
        device.call_bytes(request.as_bytes(), &mut reply).unwrap();
    }
    let commands = sim.card(|card| card.take_commands());
    let tokens = BTreeSet::from_iter(commands.iter().filter_map(|command| command.token));
    assert_eq!(tokens, (1..=255).collect());
    let general = query_hca_cap_out::view(&reply).unwrap().capability().cmd_hca_cap();
    assert_eq!((general, general.cmdif_checksum()), (&device.caps().current.general, 3));
    close(&sim, device);
}

#[test]
fn unsigned_replies_are_refused_once_signatures_are_on() {
    // The card claims to have taken the new capabilities, and goes on as before.
    let sim = Sim::new(Profile::Cx6dx);
    intercept(&sim, Opcode::SET_HCA_CAP, Action::Reply(vec![]));
    let opened = Device::open(sim.clone(), &Config { signatures: true, ..Config::default() });
    assert_eq!(opened.err(), Some(Error::Corrupt(Opcode::QUERY_HCA_CAP)));
    assert_eq!(sim.live_dma_buffers(), 0);
}

#[test]
fn errors_name_the_command_and_its_cause() {
    let (sim, device) = open();
    intercept(&sim, Opcode::ALLOC_PD, Action::Fail(Status::BAD_RESOURCE, 0x65b500));
    assert_eq!(
        Pd::allocate(&device).err().unwrap().to_string(),
        "ALLOC_PD(0x800) op_mod(0x0) failed, status bad resource(0x5), syndrome (0x65b500)"
    );
    intercept(&sim, Opcode::NOP, Action::Undelivered(DeliveryError::Token));
    assert_eq!(
        device.call(&nop_in::request()).unwrap_err().to_string(),
        "NOP(0x80d) was not delivered: bad token(0x2)"
    );
    close(&sim, device);
}

#[test]
fn safe_calls_refuse_commands_that_touch_dma() {
    let (sim, device) = open();
    let mut disguised = nop_in::request();
    disguised.set_opcode(Opcode::CREATE_MKEY.0);
    assert!(matches!(device.call(&disguised), Err(Error::Invalid(_))));
    assert!(matches!(
        device.submit(destroy_cq_in::request().as_bytes(), 16),
        Err(Error::Invalid(_))
    ));
    assert!(matches!(device.call_bytes(&[0x08, 0x0d], &mut [0; 16]), Err(Error::Field(_))));
    assert!(matches!(device.submit(nop_in::request().as_bytes(), 8), Err(Error::Invalid(_))));
    assert!(matches!(
        device.submit(nop_in::request().as_bytes(), usize::MAX),
        Err(Error::OutOfRange { .. })
    ));
    assert_eq!(sim.snapshot().failed_commands, []);
    close(&sim, device);
}

#[test]
fn a_small_command_allocates_nothing() {
    let (sim, device) = open();
    let before = sim.allocation_count();
    let mut pending = device.submit(nop_in::request().as_bytes(), 528).unwrap();
    sim.advance(Duration::from_millis(1));
    assert_eq!(pending.poll(&mut [0; 528]), Poll::Ready(Ok(())));
    assert_eq!(sim.allocation_count(), before);
    drop(pending);
    close(&sim, device);
}

#[test]
fn a_card_that_is_gone_fails_every_command_at_once() {
    let (sim, device) = open();
    sim.set_pci_link(false);
    let start = sim.now();
    for _ in 0..100 {
        assert_eq!(device.call(&nop_in::request()), Err(Error::Gone));
    }
    assert_eq!(device.close(), Err(Error::Gone));
    assert!(sim.now() - start < Duration::from_secs(1));
    drop(device);
    assert_eq!((sim.live_dma_buffers(), sim.live_allocations()), (0, 0));
}

#[test]
fn a_trace_has_the_form_of_linux_dumps() {
    let text = Arc::new(Mutex::new(String::new()));
    let sink = text.clone();
    let traced = Traced::new(Sim::new(Profile::Cx6dx), move |dump| {
        sink.lock().unwrap().push_str(&dump.to_string())
    });
    Device::open(traced, &Config::default()).unwrap().close().unwrap();
    let expected = "dump command data ENABLE_HCA(0x104) INPUT\n000: 01040000 00000000 00000000 00000000\n\
        dump command data ENABLE_HCA(0x104) OUTPUT\n000: 00000000 00000000 00000000 00000000\n";
    let text = text.lock().unwrap();
    assert!(text.starts_with(expected));
    assert!(text.contains("\n1000: "), "a capability page is dumped in full");
}
