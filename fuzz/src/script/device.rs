//! Steps on a device and its port, and things that happen to any host.

use std::task::Poll;

use mlx5_core::port::VportList;
use mlx5_core::{Commands, Error, Event, Half, Result, Uar};
use mlx5_ifc::zerocopy::IntoBytes;
use mlx5_ifc::{Command, Layout, nop_in, query_hca_cap_in, query_hca_cap_out};
use mlx5_sim::Impairments;

use super::world::World;
use super::{fields, steps};
use crate::draw::Draw;

steps! {
    pass_time pass_time take_events take_events maintain inquire set_port submit poll_command
    repeat_query want_pages spoil_cable run_out_of_memory restart recover
}

fn pass_time(world: &mut World, draw: &mut Draw) -> Result<()> {
    world.sim().advance(draw.duration());
    Ok(())
}

pub(super) fn take_events(world: &mut World, _: &mut Draw) -> Result<()> {
    let host = world.host()?;
    host.device.interrupt();
    let events: Vec<Event> = std::iter::from_fn(|| host.device.next_event()).take(64).collect();
    for event in &events {
        host.rdma.iter().for_each(|rdma| rdma.notice(event));
        if let Some(interface) = &host.interface {
            interface.ethernet.handle_event(event)?;
        }
    }
    Ok(())
}

fn maintain(world: &mut World, _: &mut Draw) -> Result<()> {
    let host = world.host()?;
    host.device.maintain()?;
    host.interface.as_ref().map_or(Ok(()), |interface| interface.ethernet.maintain())
}

fn inquire(world: &mut World, draw: &mut Draw) -> Result<()> {
    let device = world.device()?;
    match draw.below(6) {
        0 => device.board_id().map(|_| _ = device.firmware_version().to_string()),
        1 => device.permanent_mac().map(|mac| _ = mac.to_string()),
        2 => device.link_is_up().map(drop),
        3 => device.link_mbps().map(drop),
        4 => device.mtu().and(device.max_mtu()).map(drop),
        _ => Uar::allocate(&device)?.destroy(),
    }
}

fn set_port(world: &mut World, draw: &mut Draw) -> Result<()> {
    let device = world.device()?;
    match draw.below(3) {
        0 => device.set_port_enabled(!draw.rarely()),
        1 => device.set_mtu(draw.mostly(4200)),
        _ => {
            let list = draw.one_of(&[VportList::Unicast, VportList::Multicast, VportList::Vlan]);
            let count = usize::from(draw.number::<u8>());
            device.set_vport_list(list, &vec![draw.number(); count])
        }
    }
}

fn submit(world: &mut World, draw: &mut Draw) -> Result<()> {
    let (host, large) = (world.host()?, draw.any());
    for _ in 0..draw.one_of(&[1, 2, 32]) {
        let (input, length) = match large {
            true => (query_hca_cap_in::request().as_bytes().to_vec(), query_hca_cap_out::BYTES),
            false => (nop_in::request().as_bytes().to_vec(), 16),
        };
        let length = draw.mostly(length as u16).into();
        host.pending.push((host.device.submit(&input, length)?, length));
    }
    Ok(())
}

fn poll_command(world: &mut World, draw: &mut Draw) -> Result<()> {
    let host = world.host()?;
    let Some((mut pending, length)) = draw.take(&mut host.pending) else { return Ok(()) };
    if draw.rarely() {
        host.pending.clear();
    }
    let (mut output, waits) = (vec![0; draw.mostly(length as u16).into()], draw.rarely());
    if waits {
        host.device.wait_for(&mut pending);
    }
    match pending.poll(&mut output) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => {
            host.pending.push((pending, length));
            Err(Error::Busy)
        }
    }
}

/// Sends a changed copy of a query that the driver has made.
fn repeat_query(world: &mut World, draw: &mut Draw) -> Result<()> {
    let device = world.device()?;
    let names = world.spy().seen().names();
    let mut queries = world.spy().seen().exchanges.clone();
    let is_query = |input: &[u8]| {
        mlx5_ifc::Opcode::of(input)
            .and_then(|opcode| opcode.name())
            .is_some_and(|name| name.starts_with("QUERY"))
    };
    queries.retain(|exchange| is_query(&exchange.input));
    let Some(mut query) = draw.take(&mut queries) else { return Ok(()) };
    let head = *query.input.first_chunk().expect("a command has 16 bytes");
    fields::edit_mailbox(&head, Half::Input, &mut query.input, &names, draw);
    query.input[..2].copy_from_slice(&head[..2]);
    device.call_bytes(&query.input, &mut vec![0; query.output_length])
}

fn want_pages(world: &mut World, draw: &mut Draw) -> Result<()> {
    let device = world.device()?;
    let usual = draw.any::<i8>() as u32;
    let count = draw.mostly(usual) as i32;
    world.sim().card(|card| card.request_pages(count));
    device.maintain()
}

fn spoil_cable(world: &mut World, draw: &mut Draw) -> Result<()> {
    world.cable.set_plugged(!draw.rarely());
    world.cable.set_latency(draw.duration() / 64);
    let [drop, duplicate, reorder] = [(); 3].map(|()| draw.one_of(&[0.0, 0.1, 0.4]));
    world.cable.impair(Impairments { drop, duplicate, reorder, seed: draw.any::<u8>().into() });
    Ok(())
}

fn run_out_of_memory(world: &mut World, draw: &mut Draw) -> Result<()> {
    world.sim().fail_allocation(draw.number::<u8>().into());
    Ok(())
}

fn restart(world: &mut World, draw: &mut Draw) -> Result<()> {
    if !draw.rarely() {
        return world.shut_down(draw.rarely());
    }
    // The caller goes on using what it has.
    world.cut_short = true;
    world.device()?.close()
}

/// Moves to a new device, as after a failure. Verbs objects stay with the old one.
fn recover(world: &mut World, draw: &mut Draw) -> Result<()> {
    let old = world.device()?;
    world.cut_short = true;
    if draw.any() {
        old.reset()?;
    }
    let _ = old.health_report().map(|report| report.to_string());
    let device = old.reopen()?;
    world.serve_interrupts(&device);
    let host = world.host()?;
    host.device = device;
    if !draw.rarely() {
        host.rdma = None;
    }
    host.interface.as_mut().map_or(Ok(()), |interface| interface.restore(&host.device))
}
