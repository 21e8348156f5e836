//! Steps in which a driver or a peer does to the card what no sound one would.

use mlx5_core::{Half, Result};
use mlx5_ifc::ring::uar;
use mlx5_ifc::{Opcode, RegisterId};

use super::frames::{frame, reseal};
use super::lies::inject_fault;
use super::platform::{Exchange, Passage};
use super::world::World;
use super::{fields, steps};
use crate::draw::{Draw, tell};

steps! {
    change_command change_command change_command change_command_descriptor repeat_command
    repeat_command repeat_command invent_command invent_command access_register change_request
    change_request change_request scribble use_bar repeat_packet repeat_packet repeat_packet
    offer_frame inject_fault
}

fn change_command(world: &mut World, draw: &mut Draw) -> Result<()> {
    world.spy().seen().plot(Passage::Command, draw);
    Ok(())
}

fn change_command_descriptor(world: &mut World, draw: &mut Draw) -> Result<()> {
    world.spy().seen().plot(Passage::CommandDescriptor, draw);
    Ok(())
}

fn change_request(world: &mut World, draw: &mut Draw) -> Result<()> {
    world.scribbled = true;
    world.spy().seen().plot(Passage::Request, draw);
    Ok(())
}

/// Changes a command and gives it to firmware behind the driver's back.
fn execute(world: &mut World, mut input: Vec<u8>, output_length: usize, draw: &mut Draw) {
    let (head, names) =
        (*input.first_chunk().expect("it has 16 bytes"), world.spy().seen().names());
    if !draw.rarely() {
        fields::edit_mailbox(&head, Half::Input, &mut input, &names, draw);
    }
    input.resize(draw.mostly(input.len() as u16).into(), 0);
    let mut output = vec![0; draw.mostly(output_length as u16).into()];
    world.sim().card(|card| card.execute(&input, &mut output));
    tell(format_args!("    {:?} gave {:02x?}", Opcode::of(&input), output.first_chunk::<12>()));
    world.spy().seen().note(input, &output);
}

/// One of the card's earlier commands, or the next in its family, such as the query of a queue.
fn repeat_command(world: &mut World, draw: &mut Draw) -> Result<()> {
    world.host()?;
    let mut seen = world.spy().seen();
    let newest = seen.exchanges.len().saturating_sub(draw.one_of(&[4, 16, usize::MAX]));
    let Some(earlier) = draw.pick(&mut seen.exchanges[newest..]).cloned() else { return Ok(()) };
    drop(seen);
    let Exchange { mut input, mut output_length, number } = earlier;
    let opcode = Opcode::of(&input).map(|opcode| Opcode(opcode.0 + draw.below(16) as u16));
    if let Some((opcode, [request, reply])) = opcode
        .filter(|_| draw.any())
        .and_then(|opcode| opcode.shapes().map(|shapes| (opcode, shapes)))
    {
        input.resize(input.len().max(request.bits / 8), 0);
        input[..2].copy_from_slice(&opcode.0.to_be_bytes());
        if number != 0 {
            input[9..12].copy_from_slice(&number.to_be_bytes()[1..]);
        }
        output_length = reply.bits / 8 + 64;
    }
    execute(world, input, output_length, draw);
    Ok(())
}

fn invent_command(world: &mut World, draw: &mut Draw) -> Result<()> {
    static DECLARED: std::sync::LazyLock<Vec<Opcode>> = std::sync::LazyLock::new(|| {
        (0..0x1000).map(Opcode).filter(|opcode| opcode.shapes().is_some()).collect()
    });
    let opcode = draw.one_of(&DECLARED);
    if !draw.rarely() {
        world.host()?;
    }
    let [request, reply] = opcode.shapes().expect("it is declared");
    let mut input = vec![0; request.bits / 8 + 64];
    input[..2].copy_from_slice(&opcode.0.to_be_bytes());
    let names = world.spy().seen().names();
    (0..draw.below(6)).for_each(|_| fields::edit(request, &mut input, &names, draw));
    execute(world, input, reply.bits / 8 + 64, draw);
    Ok(())
}

/// Reads a register, changes it and writes it back.
fn access_register(world: &mut World, draw: &mut Draw) -> Result<()> {
    world.host()?;
    let id = draw.one_of(RegisterId::ALL);
    let mut request = mlx5_core::RegisterAccess::Read.header(id);
    let mut register = vec![0; id.shape().map_or(0, |shape| shape.bits / 8).max(4)];
    // Most registers have their port here.
    register[1] = 1;
    let mut reply = vec![0; 16 + register.len()];
    world.sim().card(|card| card.execute(&[request.as_ref(), &register].concat(), &mut reply));
    request.set_op_mod(draw.one_of(&[0, 0, 1]));
    let register = if reply[0] == 0 { &reply[16..] } else { &register };
    execute(world, [request.as_ref(), register].concat(), reply.len(), draw);
    Ok(())
}

/// Overwrites part of a ring, a doorbell record or any other memory that the card reads.
fn scribble(world: &mut World, draw: &mut Draw) -> Result<()> {
    world.scribbled = true;
    let mut seen = world.spy().seen();
    let rings =
        seen.rings(&[Opcode::CREATE_QP, Opcode::CREATE_SQ, Opcode::CREATE_RQ, Opcode::CREATE_RMP]);
    let mut places = match draw.any() {
        false => rings.into_iter().map(|(_, ring)| ring).collect(),
        true => seen.names().addresses,
    };
    if let Some(place) = draw.take(&mut places) {
        let reach = draw.one_of(&[8, 64, 512, 4096]);
        (0..=draw.below(3)).for_each(|_| draw.damage(seen.memory(place), reach));
    }
    Ok(())
}

fn use_bar(world: &mut World, draw: &mut Draw) -> Result<()> {
    let page = match draw.rarely() {
        true => draw.number::<u8>().into(),
        false => u64::from(world.device()?.uar_number()?),
    };
    let registers =
        [uar::SEND, uar::SEND + 0x100, uar::CQ_ARM, uar::EQ_ARM, uar::EQ_UPDATE, 0x10, 0x14, 0x18];
    let register = draw.one_of(&registers) as u64;
    let start = if register < 0x20 { 0 } else { page << draw.one_of(&[12, 14, 16]) };
    let offset = draw.mostly(start + register);
    let mut numbers = world.spy().seen().names().numbers;
    let words = [(); 2].map(|()| {
        let number = draw.take(&mut numbers).unwrap_or(0) << draw.one_of(&[8, 0, 24]);
        (number | if draw.any() { draw.number() } else { 0 }).to_be_bytes()
    });
    let mut data = words.concat();
    data.resize(draw.one_of(&[8, 4, 8, 4, 64, 0, 1, 6]), 0);
    world.sim().card(|card| {
        card.bar_write(offset, &data);
        card.bar_read(draw.mostly(offset), &mut data);
    });
    Ok(())
}

/// Sends a changed copy of a packet that has been on the cable, or is still on it.
fn repeat_packet(world: &mut World, draw: &mut Draw) -> Result<()> {
    let recent = world.recent.lock();
    let Some((sender, mut frame)) = recent.get(draw.below(recent.len())).cloned() else {
        return Ok(());
    };
    drop(recent);
    let transport = match frame.get(12..14) {
        _ if world.infiniband => {
            8 + 40 * usize::from(frame.get(1).is_some_and(|next| next & 3 == 3))
        }
        Some([0x08, 0x00]) => 42,
        Some([0x86, 0xdd]) => 62,
        _ => 54,
    };
    if let Some(headers) = frame.get_mut(transport..).filter(|headers| headers.len() >= 12) {
        if draw.any() {
            headers[0] = headers[0] & 0xe0 | draw.below(0x18) as u8;
        }
        let psn =
            u32::from_be_bytes([0, headers[9], headers[10], headers[11]]) + draw.below(4) as u32;
        headers[9..12].copy_from_slice(&psn.to_be_bytes()[1..]);
        (0..draw.below(3)).for_each(|_| draw.damage(headers, 44));
    }
    if draw.rarely() {
        draw.damage(&mut frame, transport);
    }
    if draw.below(4) == 3 {
        frame.resize(transport + draw.one_of(&[16, 20, 28, 32, 44, 272, 1040, 1056, 4200, 0]), 0);
    }
    if !draw.rarely() {
        reseal(&mut frame, world.infiniband);
    }
    world.spies[1 - sender].sim.card(|card| card.receive(&frame));
    Ok(())
}

fn offer_frame(world: &mut World, draw: &mut Draw) -> Result<()> {
    let mut frame = frame(world.side, draw);
    let (start, bytes) = (draw.below(frame.len().min(80)), draw.rest());
    frame[start..].iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
    world.sim().card(|card| card.receive(&frame));
    Ok(())
}
