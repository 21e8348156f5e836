//! Steps on an Ethernet interface and its queues.

#![allow(unsafe_code)]

use std::collections::VecDeque;

use mlx5_core::dma::DmaBuffer;
use mlx5_core::{Device, Error, RateLimit, Result};
use mlx5_en::raw::{Fragment, Frame, RawReceiver, RawSender, SendConfig};
use mlx5_en::*;

use super::frames::{GROUP, STRANGER, VLAN, frame, mac_of};
use super::platform::Spy;
use super::steps;
use super::world::World;
use crate::draw::Draw;

steps! {
    send send send_raw send_raw receive receive receive receive_raw add_sender add_receiver
    end_queue tune_queue set_filters set_interface read_counters arm_queues fail_queue close_interface
}

const MOST_QUEUES: usize = 4;
/// The memory of a raw queue.
const ARENA: usize = 16 << 10;
const TOO_MANY: Error = Error::Full("list of queues");

pub struct Interface {
    senders: Vec<Sender<Spy>>,
    receivers: Vec<Receiver<Spy>>,
    raw_sender: Option<Raw<RawSender<Spy, u32>>>,
    raw_receiver: Option<Raw<RawReceiver<Spy, u32>>>,
    interrupt: Option<Interrupt<Spy>>,
    pub ethernet: Ethernet<Spy>,
}

struct Raw<Q> {
    queue: Q,
    /// The place of its memory among the world's arenas.
    arena: usize,
    contexts: Contexts,
}

/// The contexts that a raw queue has been given. Each comes back once, and in order.
#[derive(Default)]
struct Contexts {
    given: u32,
    out: VecDeque<u32>,
}

impl Contexts {
    fn lend<E>(&mut self, push: impl FnOnce(u32) -> Result<(), E>) -> bool {
        let taken = push(self.given).is_ok();
        self.out.extend(taken.then_some(self.given));
        self.given += 1;
        taken
    }

    fn take_back(&mut self, context: u32) {
        assert_eq!(self.out.pop_front(), Some(context), "a context came back out of turn");
    }
}

impl Interface {
    /// Makes everything again on a device that has been reopened.
    pub fn restore(&mut self, device: &Device<Spy>) -> Result<()> {
        self.ethernet.restore(device)?;
        self.interrupt.iter_mut().try_for_each(|interrupt| interrupt.restore(device))?;
        let (ethernet, interrupt) = (&self.ethernet, self.interrupt.as_ref());
        self.senders.iter_mut().try_for_each(|sender| sender.restore(ethernet, interrupt))?;
        self.receivers.iter_mut().try_for_each(|receiver| receiver.restore(ethernet, interrupt))?;
        if let Some(Raw { queue, contexts, .. }) = &mut self.raw_sender {
            queue.restore(ethernet, None, |context| contexts.take_back(context))?;
        }
        let Some(Raw { queue, contexts, .. }) = &mut self.raw_receiver else { return Ok(()) };
        queue.restore(ethernet, interrupt, |context| contexts.take_back(context))
    }

    fn queue(&self, draw: &mut Draw) -> Result<QueueId> {
        let mut ids: Vec<_> = self.senders.iter().flat_map(Sender::ids).collect();
        ids.extend(self.receivers.iter().map(Receiver::id));
        ids.extend(self.raw_sender.iter().map(|raw| raw.queue.id()));
        ids.extend(self.raw_receiver.iter().map(|raw| raw.queue.id()));
        draw.take(&mut ids).ok_or(Error::Invalid("there is no queue"))
    }

    fn receive_config(&self, draw: &mut Draw) -> ReceiveConfig<'_, Spy> {
        ReceiveConfig {
            entries: draw.ring_size(),
            buffer_bytes: draw.rarely().then(|| draw.number::<u16>().into()),
            fragments: draw.mostly(1),
            strip_vlan: draw.any(),
            interrupt: self.interrupt.as_ref().filter(|_| draw.any()),
        }
    }
}

fn interface(world: &mut World) -> Result<&mut Interface> {
    let host = world.host()?;
    if let Some(ref mut interface) = host.interface {
        return Ok(interface);
    }
    Ok(host.interface.insert(Interface {
        ethernet: Ethernet::open(&host.device, &Config::default())?,
        senders: Vec::new(),
        receivers: Vec::new(),
        raw_sender: None,
        raw_receiver: None,
        interrupt: Interrupt::new(&host.device, 1).ok(),
    }))
}

fn new_arena(world: &mut World) -> Result<usize> {
    let arena = DmaBuffer::new(world.device()?.bus(), ARENA)?;
    world.arenas.push(arena);
    Ok(world.arenas.len() - 1)
}

pub(super) fn offloads(draw: &mut Draw) -> Offloads {
    let (bits, mss) = (draw.any::<u8>(), draw.one_of(&[0, 0, 0, 100, 1400]));
    let vlan = (bits >= 0xc0).then(|| draw.mostly(VLAN));
    Offloads {
        ip_checksum: bits & 1 == 1,
        transport_checksum: bits & 2 == 2,
        mss: draw.mostly(mss),
        vlan,
    }
}

pub(super) fn moderation(draw: &mut Draw) -> Moderation {
    Moderation { count: draw.number(), period_us: draw.number() }
}

pub(super) fn rate_limit(draw: &mut Draw) -> RateLimit {
    let usual = draw.one_of(&[1_000_000, 0, 10_000, 50_000_000]);
    RateLimit {
        kbps: draw.mostly(usual),
        burst_bytes: draw.mostly(0),
        typical_packet_bytes: draw.mostly(0),
    }
}

fn add_sender(world: &mut World, draw: &mut Draw) -> Result<()> {
    let interface = interface(world)?;
    let config = SenderConfig {
        buffers: draw.ring_size(),
        buffer_bytes: draw.any::<bool>().then(|| draw.mostly(10_000)),
        priority: if draw.rarely() { Priority::PerFrame } else { Priority::Fixed(draw.number()) },
        interrupt: interface.interrupt.as_ref().filter(|_| draw.any()),
    };
    (interface.senders.len() < MOST_QUEUES).then_some(()).ok_or(TOO_MANY)?;
    interface.senders.push(interface.ethernet.sender(&config)?);
    Ok(())
}

fn add_receiver(world: &mut World, draw: &mut Draw) -> Result<()> {
    let interface = interface(world)?;
    (interface.receivers.len() < MOST_QUEUES).then_some(()).ok_or(TOO_MANY)?;
    interface.receivers.push(interface.ethernet.receiver(&interface.receive_config(draw))?);
    Ok(())
}

fn send(world: &mut World, draw: &mut Draw) -> Result<()> {
    if interface(world)?.senders.is_empty() {
        add_sender(world, &mut Draw::new(&[0, 0, 1]))?;
    }
    let side = 1 - world.side;
    let frame = frame(side, draw);
    let sender = draw.pick(&mut interface(world)?.senders).ok_or(Error::Closed)?;
    let offloads = offloads(draw);
    for _ in 0..draw.one_of(&[1, 1, 3, 10]) {
        let _ = sender.push_with(frame.len(), offloads, |bytes| bytes.copy_from_slice(&frame));
    }
    if let (true, Ok(mut buffer)) = (draw.rarely(), sender.allocate(draw.length())) {
        let _ = buffer.set_len(draw.mostly(60));
        if let Err((_, buffer)) = sender.push(buffer, offloads) {
            sender.recycle(buffer);
        }
    }
    if !draw.rarely() {
        sender.flush();
    }
    if !draw.rarely() {
        sender.reclaim();
    }
    // Frames of other priorities go to other queues.
    let burst = Vec::from_iter((0..draw.one_of(&[0, 0, 2, 9])).map(|_| self::frame(side, draw)));
    let mut frames = burst.iter();
    let fill =
        |bytes: &mut [u8]| bytes.copy_from_slice(frames.next().expect("one for each length"));
    let _ = sender.push_burst(burst.iter().map(Vec::len), offloads, fill);
    Ok(())
}

fn send_raw(world: &mut World, draw: &mut Draw) -> Result<()> {
    let config = SendConfig {
        blocks: 4 * (draw.ring_size() & 0xff_ffff),
        priority: draw.mostly(0),
        interrupt: None,
    };
    if interface(world)?.raw_sender.is_none() {
        let (arena, interface) = (new_arena(world)?, interface(world)?);
        let queue = interface.ethernet.raw_sender(&config)?;
        interface.raw_sender = Some(Raw { queue, arena, contexts: Contexts::default() });
    }
    let bytes = frame(1 - world.side, draw);
    let arena = interface(world)?.raw_sender.as_ref().ok_or(Error::Closed)?.arena;
    world.arenas[arena].write(0, &bytes)?;
    let address = world.arenas[arena].bus_address();
    let Some(Raw { queue, contexts, .. }) = &mut interface(world)?.raw_sender else {
        return Ok(());
    };

    let head = if draw.any() { &bytes[..draw.below(bytes.len() + 1)] } else { &bytes };
    let piece = (bytes.len() - head.len()).div_ceil(draw.one_of(&[1, 2, 5, 70])).max(1);
    let fragment = |start| Fragment {
        address: address + start as u64,
        len: piece.min(bytes.len() - start) as u32,
    };
    let fragments: Vec<_> = (head.len()..bytes.len()).step_by(piece).map(fragment).collect();
    let (offloads, count) = (offloads(draw), draw.one_of(&[1, 1, 3, 10]));
    queue.stage(|burst| {
        for _ in 0..count {
            let frame = Frame { head, address, fragments: &fragments, offloads };
            // SAFETY: the frame is in the arena, which outlasts the device.
            contexts.lend(|context| unsafe { burst.push(frame, context) });
        }
    });
    if !draw.rarely() {
        queue.flush();
    }
    if !draw.rarely() {
        queue.complete(|context, _| contexts.take_back(context));
    }
    Ok(())
}

/// Offers frames from the wire and takes them from the queues.
fn receive(world: &mut World, draw: &mut Draw) -> Result<()> {
    if interface(world)?.receivers.is_empty() {
        add_receiver(world, &mut Draw::new(&[]))?;
    }
    let (sim, is_honest, mut frame) =
        (world.sim().clone(), world.is_honest, frame(world.side, draw));
    let (interface, mut count) = (interface(world)?, 0);
    let (most, keeps, is_alone) = (draw.mostly(u32::MAX), draw.rarely(), !draw.rarely());
    if is_alone {
        interface
            .receivers
            .iter_mut()
            .for_each(|receiver| _ = receiver.receive(u32::MAX, |_, _| count += 1));
    }
    (0..draw.one_of(&[1, 1, 3, 10])).for_each(|_| sim.card(|card| card.receive(&frame)));
    frame.resize(frame.len().max(60), 0);
    let mut check = |bytes: &[u8], received: Received| {
        let _ = (received.hash(), received.ip_checksum_ok(), received.transport_checksum_ok());
        assert_eq!(bytes.len(), received.bytes());
        if is_honest && is_alone {
            let tag = received.vlan().map(|tag| [&frame[12..14], &tag.to_be_bytes()].concat());
            let whole = [&bytes[..12], &tag.unwrap_or_default(), &bytes[12..]].concat();
            assert!(whole.starts_with(&frame), "{frame:02x?} arrived as {whole:02x?}");
        }
        count += 1;
    };
    for receiver in &mut interface.receivers {
        if !keeps {
            receiver.receive(most, |bytes, received| check(bytes, received));
            continue;
        }
        let mut kept = Vec::new();
        receiver.take(most, |buffer, received| {
            check(&buffer, received);
            kept.push(buffer);
        });
        kept.into_iter().skip(draw.below(2)).for_each(|buffer| _ = receiver.recycle(buffer));
    }
    world.tally.frames += count;
    Ok(())
}

fn receive_raw(world: &mut World, draw: &mut Draw) -> Result<()> {
    if interface(world)?.raw_receiver.is_none() {
        let (arena, interface) = (new_arena(world)?, interface(world)?);
        let fragments = draw.one_of(&[1, 2]);
        let queue = interface
            .ethernet
            .raw_receiver(&ReceiveConfig { fragments, ..interface.receive_config(draw) })?;
        interface.raw_receiver = Some(Raw { queue, arena, contexts: Contexts::default() });
    }
    let arena = interface(world)?.raw_receiver.as_ref().ok_or(Error::Closed)?.arena;
    let (sim, address, frame) =
        (world.sim().clone(), world.arenas[arena].bus_address(), frame(world.side, draw));
    let Some(Raw { queue, contexts, .. }) = &mut interface(world)?.raw_receiver else {
        return Ok(());
    };
    let (bytes, split) = (queue.buffer_bytes(), draw.any::<bool>().then(|| draw.below(256) as u32));
    for _ in 0..draw.below(10) * usize::from(bytes as usize <= ARENA) {
        let pieces =
            split.map(|len| [len, bytes.saturating_sub(len)].map(|len| Fragment { address, len }));
        contexts.lend(|context| {
            // SAFETY: the buffers are in the arena, which outlasts the device and which nobody reads.
            queue.refill(|refill| unsafe {
                match pieces {
                    Some(pieces) => refill.push_scattered(pieces, context),
                    None => refill.push(address, context),
                }
            })
        });
    }
    sim.card(|card| card.receive(&frame));
    queue.receive(draw.mostly(u32::MAX), |context, received| {
        contexts.take_back(context);
        assert!(received.map_or(0, |received| received.bytes()) <= bytes as usize);
    });
    Ok(())
}

fn end_queue(world: &mut World, draw: &mut Draw) -> Result<()> {
    let (interface, destroys) = (interface(world)?, !draw.rarely());
    let ended = match draw.below(5) {
        0 => draw.take(&mut interface.senders).filter(|_| destroys).map(Sender::destroy),
        1 => draw.take(&mut interface.receivers).filter(|_| destroys).map(Receiver::destroy),
        2 => interface.raw_sender.take().filter(|_| destroys).map(
            |Raw { queue, mut contexts, .. }| {
                queue
                    .destroy(|context| contexts.take_back(context))
                    .map(|()| assert!(contexts.out.is_empty()))
            },
        ),
        3 => interface.raw_receiver.take().filter(|_| destroys).map(
            |Raw { queue, mut contexts, .. }| {
                queue
                    .destroy(|context| contexts.take_back(context))
                    .map(|()| assert!(contexts.out.is_empty()))
            },
        ),
        _ => interface.interrupt.take().and(None),
    };
    ended.unwrap_or(Ok(()))
}

fn tune_queue(world: &mut World, draw: &mut Draw) -> Result<()> {
    let interface = interface(world)?;
    let (ethernet, queue) = (&interface.ethernet, interface.queue(draw)?);
    match draw.below(5) {
        0 => ethernet.set_rate_limit(queue, rate_limit(draw)),
        1 => ethernet.set_moderation(queue, moderation(draw)),
        2 => ethernet.set_vlan_stripping(queue, draw.any()),
        3 => ethernet.restart(queue),
        _ => ethernet.set_rss_table(&[queue, interface.queue(draw)?].repeat(draw.below(3))),
    }
}

fn set_filters(world: &mut World, draw: &mut Draw) -> Result<()> {
    let ethernet = &interface(world)?.ethernet;
    let count = draw.one_of(&[1, 0, 2, 3, 40]);
    let run = |first: [u8; 6]| {
        Vec::from_iter((0..count).map(|step| Mac::from_bits(Mac(first).to_bits() + step)))
    };
    if draw.any() {
        let ids = Vec::from_iter((0..count as u16).map(|step| draw.mostly(VLAN + step)));
        return ethernet.set_vlans(Some(&ids[..]).filter(|_| !draw.rarely()));
    }
    let [unicast, multicast] =
        if draw.rarely() { [GROUP, STRANGER] } else { [STRANGER, GROUP] }.map(run);
    ethernet.set_filter(&Filter {
        unicast: &unicast,
        multicast: &multicast,
        all_multicast: draw.any(),
        promiscuous: draw.any(),
    })
}

fn set_interface(world: &mut World, draw: &mut Draw) -> Result<()> {
    let own = mac_of(world.side);
    let ethernet = &interface(world)?.ethernet;
    match draw.below(4) {
        0 => ethernet.set_mtu(draw.number()),
        1 => ethernet.set_mac(Mac(draw.one_of(&[own, STRANGER, GROUP, [0; 6]]))),
        2 => ethernet.set_rss_key(&[draw.any(); 40]),
        _ => ethernet.link().and(ethernet.mac()).and(ethernet.rss_entries()).map(drop),
    }
}

fn read_counters(world: &mut World, draw: &mut Draw) -> Result<()> {
    let mut reader = interface(world)?.ethernet.counter_reader()?;
    (0..draw.below(4)).for_each(|_| _ = reader.poll());
    reader.read().map(drop)
}

fn arm_queues(world: &mut World, _: &mut Draw) -> Result<()> {
    let interface = interface(world)?;
    interface.interrupt.iter_mut().for_each(|interrupt| interrupt.acknowledge(|_| ()));
    interface
        .senders
        .iter_mut()
        .for_each(|sender| _ = (sender.arm(), sender.health(), sender.stats(), sender.is_idle()));
    interface
        .receivers
        .iter_mut()
        .for_each(|receiver| _ = (receiver.arm(), receiver.health(), receiver.stats()));
    interface.raw_sender.iter_mut().for_each(|raw| _ = raw.queue.arm());
    interface.raw_receiver.iter_mut().for_each(|raw| _ = raw.queue.arm());
    Ok(())
}

fn fail_queue(world: &mut World, draw: &mut Draw) -> Result<()> {
    let snapshot = world.sim().snapshot();
    let mut queues: Vec<_> = snapshot.sqs.iter().map(|sq| sq.number).collect();
    queues.extend(snapshot.rqs.iter().map(|rq| rq.number));
    if let Some(queue) = draw.take(&mut queues) {
        world.sim().card(|card| card.fail_next_request(queue));
    }
    Ok(())
}

fn close_interface(world: &mut World, draw: &mut Draw) -> Result<()> {
    let Some(mut interface) = world.host()?.interface.take() else { return Ok(()) };
    if !draw.rarely() {
        (interface.senders, interface.receivers) = (Vec::new(), Vec::new());
        (interface.raw_sender, interface.raw_receiver) = (None, None);
    }
    interface.ethernet.close()
}
