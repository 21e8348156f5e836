//! Our side of the Ethernet cases. The raw queues have a pointer-sized context.

use std::num::NonZeroU64;

use anyhow::Result;
use mlx5_en::raw::{Frame, RawReceiver, RawSender, SendConfig};
use mlx5_en::{
    Config, Ethernet, Offloads, Priority, ReceiveConfig, Received, Receiver, Sender, SenderConfig,
};
use mlx5_sim::Profile;

use super::cases::{Case, Layer, Work};
use super::platform::Bench;
use super::requests::{BUFFER, Done, FIRST_ID, FRAME_ROOM, Request};
use super::rounds::{Lane, Side};
use super::{Ours, REQUESTS};
use crate::measure::ROUND;

type Context = NonZeroU64;

const CHECKSUMS: Offloads =
    Offloads { ip_checksum: true, transport_checksum: true, mss: 0, vlan: None };

struct Sending {
    queue: RawSender<Bench, Context>,
    frames: Vec<(Context, &'static [u8], u64)>,
    freed: Vec<u64>,
}

#[inline(never)]
fn send(queue: &mut RawSender<Bench, Context>, frames: &[(Context, &[u8], u64)]) {
    queue.send(|burst| {
        for &(context, bytes, address) in frames {
            // SAFETY: no card reads these rings.
            unsafe {
                burst.push(Frame { offloads: CHECKSUMS, ..Frame::new(bytes, address) }, context)
            }
            .unwrap();
        }
    });
}

impl Side for Sending {
    fn post(&mut self, order: &[u32]) {
        order.iter().for_each(|_| send(&mut self.queue, &self.frames));
    }

    fn poll(&mut self, _: u32) {
        let mut places = self.freed.iter_mut();
        let count = self.queue.complete(|context, outcome| {
            *places.next().unwrap() = outcome.map(|()| context.get()).unwrap();
        });
        assert_eq!(count as usize, ROUND);
    }

    /// The peer reports only the last frame of each burst, where we give back every one.
    fn done(&self) -> Vec<Done> {
        let last = |burst: &[u64]| Done { id: burst[REQUESTS - 1], ..Done::default() };
        self.freed.chunks(REQUESTS).map(last).collect()
    }
}

struct Receiving {
    queue: RawReceiver<Bench, Context>,
    buffers: Vec<(Context, u64)>,
    frames: Vec<Option<(Context, Received)>>,
}

#[inline(never)]
fn refill(queue: &mut RawReceiver<Bench, Context>, buffers: &[(Context, u64)]) {
    queue.refill(|refill| {
        for &(context, address) in buffers {
            // SAFETY: no card reads these rings.
            unsafe { refill.push(address, context) }.unwrap();
        }
    });
}

#[inline(never)]
fn receive(queue: &mut RawReceiver<Bench, Context>, places: &mut [Option<(Context, Received)>]) {
    let mut places = places.iter_mut();
    queue.receive(places.len() as u32, |context, received| {
        *places.next().unwrap() = Some((context, received.unwrap()));
    });
}

impl Side for Receiving {
    fn post(&mut self, order: &[u32]) {
        order.iter().for_each(|_| refill(&mut self.queue, &self.buffers));
    }

    fn poll(&mut self, _: u32) {
        self.frames.chunks_exact_mut(REQUESTS).for_each(|places| receive(&mut self.queue, places));
    }

    fn done(&self) -> Vec<Done> {
        self.frames
            .iter()
            .flatten()
            .map(|(context, frame)| received(context.get(), frame))
            .collect()
    }
}

fn received(id: u64, frame: &Received) -> Done {
    let (bytes, checksum_ok) = (frame.bytes() as u32, frame.transport_checksum_ok().into());
    Done { id, opcode: Done::RECEIVED, bytes, immediate: 0, checksum_ok }
}

/// The frames are in their buffers already, as the peer's are.
struct SendingSafely {
    queue: Sender<Bench>,
    lens: Vec<usize>,
    reclaimed: usize,
}

#[inline(never)]
fn send_safely(queue: &mut Sender<Bench>, lens: &[usize]) {
    queue.push_burst(lens.iter().copied(), CHECKSUMS, |_| ()).unwrap();
    queue.flush();
}

impl Side for SendingSafely {
    fn post(&mut self, order: &[u32]) {
        order.iter().for_each(|_| send_safely(&mut self.queue, &self.lens));
    }

    fn poll(&mut self, _: u32) {
        self.reclaimed = self.queue.reclaim() as usize;
    }

    /// This queue gives only a count.
    fn done(&self) -> Vec<Done> {
        let lasts = (0..self.reclaimed as u64).skip(REQUESTS - 1).step_by(REQUESTS);
        lasts.map(|last| Done { id: FIRST_ID + last, ..Done::default() }).collect()
    }
}

/// Each frame is known by its address.
struct ReceivingSafely {
    queue: Receiver<Bench>,
    frames: Vec<Option<(usize, Received)>>,
}

#[inline(never)]
fn receive_safely(queue: &mut Receiver<Bench>, places: &mut [Option<(usize, Received)>]) {
    let mut places = places.iter_mut();
    queue.receive(places.len() as u32, |bytes, received| {
        *places.next().unwrap() = Some((bytes.as_ptr().addr(), received));
    });
}

impl Side for ReceivingSafely {
    /// This queue refills itself as it is polled.
    fn post(&mut self, _: &[u32]) {}

    fn poll(&mut self, _: u32) {
        for places in self.frames.chunks_exact_mut(REQUESTS) {
            receive_safely(&mut self.queue, places);
        }
    }

    fn done(&self) -> Vec<Done> {
        let pool = self.frames.iter().flatten().map(|frame| frame.0).min().unwrap_or(0);
        let id = |address| FIRST_ID + (address - pool) as u64 / u64::from(FRAME_ROOM);
        self.frames.iter().flatten().map(|(address, frame)| received(id(address), frame)).collect()
    }
}

fn side(case: &Case, interface: &Ethernet<Bench>, lkey: u32) -> Result<Box<dyn Side>> {
    let requests =
        Request::all(&Case { layer: Layer::Raw, ..*case }, REQUESTS, lkey, None).into_iter();
    let requests = requests.map(|request| (Context::new(request.id).unwrap(), request.list()[0]));
    let (entries, buffer_bytes) = (ROUND as u32, Some(FRAME_ROOM));
    let receives = ReceiveConfig { entries, buffer_bytes, ..ReceiveConfig::default() };
    Ok(match (case.work.sends(), case.layer == Layer::Safe) {
        (true, false) => Box::new(Sending {
            // The size of ring that the safe layer makes for as many frames.
            queue: interface
                .raw_sender(&SendConfig { blocks: 2 * entries, ..SendConfig::default() })?,
            frames: requests.map(|(id, piece)| (id, piece.bytes(), piece.address)).collect(),
            freed: vec![0; ROUND],
        }),
        (false, false) => Box::new(Receiving {
            queue: interface.raw_receiver(&receives)?,
            buffers: requests.map(|(id, piece)| (id, piece.address)).collect(),
            frames: vec![None; ROUND],
        }),
        (true, true) => Box::new(SendingSafely {
            queue: interface.sender(&SenderConfig {
                buffers: entries,
                buffer_bytes: Some(BUFFER as u32),
                priority: Priority::Fixed(0),
                interrupt: None,
            })?,
            lens: vec![BUFFER; REQUESTS],
            reclaimed: 0,
        }),
        (false, true) => Box::new(ReceivingSafely {
            queue: interface.receiver(&receives)?,
            frames: vec![None; ROUND],
        }),
    })
}

pub fn set_up(case: &Case) -> Result<Ours> {
    let inlines = matches!(case.work, Work::SendFrames(1..));
    let device = Bench::open(if inlines { Profile::Cx4lx } else { Profile::Cx6dx })?;
    let interface = Ethernet::open(&device, &Config::default())?;
    let lkey = device.platform().take_memory().key;
    let lane = |_| {
        let side = side(case, &interface, lkey)?;
        Ok(Lane { side, memory: device.platform().take_memory() })
    };
    let lanes = (0..case.lanes).map(lane).collect::<Result<_>>()?;
    std::mem::forget(interface);
    Ok(Ours { lanes, lkey })
}
