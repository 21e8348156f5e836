//! A small kernel around a `Nic`.
//!
//! It calls the data path under the simulator's lock, which panics if the driver then sleeps or
//! allocates, as a kernel's atomic context would forbid.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt;
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, mpsc};
use std::time::Duration;

use mlx5_core::host::Locked;
use mlx5_core::ifc::{Command, modify_sq_in, set_pp_rate_limit_in};
use mlx5_core::platform::Direction;
use mlx5_core::{Commands, Completions, Config, Error, Event, Platform, Result};
use mlx5_en::raw::Frame;
use mlx5_en::{Link, Received, SendError};
use mlx5_nic::{Function, Level, Nic, Room, Settings, Stack};
use mlx5_sim::{Profile, Sim};

pub const CHANNELS: u16 = 2;
const RATE_INDEX: u16 = 1;
const READY: u8 = 1;

/// Bytes that are mapped for the card.
pub struct Mapped {
    bytes: Vec<u8>,
    address: u64,
    direction: Direction,
}

#[derive(Default)]
pub struct Seen {
    /// The size of each started channel's buffers.
    pub started: BTreeMap<u16, u32>,
    pub due: Vec<u16>,
    pub frames: Vec<Vec<u8>>,
    pub sent: u32,
    pub link: bool,
    pub log: Vec<String>,
    pub events: Vec<Event>,
    /// Which of the host's allocations were receive buffers.
    pub buffers: Vec<u64>,
}

pub struct Kernel {
    sim: Sim,
    seen: Mutex<Seen>,
}

impl Kernel {
    fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap()
    }

    fn map(&self, mut bytes: Vec<u8>, direction: Direction) -> Option<Mapped> {
        // SAFETY: the bytes stay in place until `unmap`.
        let address = unsafe { self.sim.dma_map(NonNull::from(&mut bytes[..]), direction) }?;
        Some(Mapped { bytes, address, direction })
    }

    fn unmap(&self, Mapped { bytes, address, direction }: Mapped) -> Vec<u8> {
        // SAFETY: the driver has given the bytes back.
        unsafe { self.sim.dma_unmap(address, bytes.len(), direction) };
        bytes
    }
}

// SAFETY: `allocate` maps a buffer of the channel's size.
unsafe impl Stack for Kernel {
    type Packet = Mapped;
    type Buffer = Mapped;

    fn start(&self, channel: u16, _: u32, buffer_bytes: u32) -> Result<()> {
        // It stands for a page pool, which there may be no memory for.
        self.unmap(self.map(vec![0], Direction::Both).ok_or(Error::OutOfMemory)?);
        assert_eq!(self.seen().started.insert(channel, buffer_bytes), None);
        Ok(())
    }

    fn pause(&self, channel: u16) {
        self.seen().due.retain(|&due| due != channel);
    }

    fn finish(&self, channel: u16) {
        self.seen().started.remove(&channel).unwrap();
    }

    fn request_poll(&self, channel: u16) {
        self.seen().due.push(channel);
    }

    fn request_service(&self, _: Duration) {}

    fn with_sends_locked(&self, _: u16, work: impl FnOnce()) {
        atomically(work);
    }

    fn allocate(&self, channel: u16) -> Option<(u64, Mapped)> {
        self.seen().buffers.push(self.sim.allocation_count());
        let len = self.seen().started[&channel] as usize;
        self.map(vec![0; len], Direction::FromCard).map(|buffer| (buffer.address, buffer))
    }

    fn deliver(&self, _: u16, buffer: Mapped, frame: &Received) -> bool {
        let bytes = self.unmap(buffer)[..frame.bytes()].to_vec();
        self.seen().frames.push(bytes);
        true
    }

    fn release(&self, _: u16, buffer: Mapped) {
        self.unmap(buffer);
    }

    fn complete(&self, _: u16, packet: Mapped, sent: bool) {
        self.unmap(packet);
        self.seen().sent += u32::from(sent);
    }

    fn reclaimed(&self, _: u16, _: bool) {}

    fn link(&self, link: Link) {
        self.seen().link = link.up;
    }

    fn event(&self, event: Event) {
        self.seen().events.push(event);
    }

    fn log(&self, _: Level, message: fmt::Arguments<'_>) {
        self.seen().log.push(message.to_string());
    }
}

fn atomically<R>(work: impl FnOnce() -> R) -> R {
    let context = Locked::<Sim, ()>::new(());
    let _atomic = context.lock();
    work()
}

pub struct Rig {
    pub sim: Sim,
    pub nic: Nic<Sim, Kernel>,
    wire: mpsc::Receiver<Vec<u8>>,
    raised: mpsc::Receiver<u16>,
}

impl Rig {
    /// An interface that is up, with the smallest queues.
    pub fn up(profile: Profile) -> Self {
        let rig = Self::probe(&Sim::new(profile)).unwrap();
        rig.start(CHANNELS).unwrap();
        rig
    }

    pub fn probe(sim: &Sim) -> Result<Self> {
        let completions = Completions::Interrupt { vector: 0 };
        let config = Config { completions, log_max_qp: 8, ..Config::default() };
        let function = Function::open(sim.clone(), &config)?;
        let kernel = Kernel { sim: sim.clone(), seen: Mutex::default() };
        let nic = Nic::new(&function, kernel, CHANNELS, &[7; 40])
            .inspect_err(|_| function.device().close().unwrap())?;
        let ((sink, wire), (raise, raised)) = (mpsc::channel(), mpsc::channel());
        sim.card(|card| card.on_transmit(move |frame| _ = sink.send(frame.to_vec())));
        sim.on_interrupt(move |vector| match vector.checked_sub(1) {
            Some(channel) => raise.send(channel).unwrap(),
            None => _ = atomically(|| function.interrupt()),
        });
        Ok(Self { sim: sim.clone(), nic, wire, raised })
    }

    pub fn start(&self, channels: u16) -> Result<()> {
        self.nic.start()?;
        self.change(|it| (it.channels, it.receive_queue, it.send_queue) = (channels, 64, 64))?;
        self.nic.up()?;
        self.settle();
        Ok(())
    }

    pub fn change(&self, edit: impl FnOnce(&mut Settings)) -> Result<()> {
        let mut settings = self.nic.settings();
        edit(&mut settings);
        self.nic.configure(&settings).inspect(|()| self.settle())
    }

    pub fn seen(&self) -> MutexGuard<'_, Seen> {
        self.nic.stack().seen()
    }

    /// Polls the channels that have asked for it, or have raised their interrupt, until none has.
    pub fn settle(&self) {
        loop {
            self.sim.advance(Duration::from_millis(1));
            let mut due = std::mem::take(&mut self.seen().due);
            due.extend(self.raised.try_iter());
            if due.is_empty() {
                return;
            }
            for channel in due {
                while atomically(|| self.nic.poll(channel, 4)) == 4 {}
                atomically(|| self.nic.arm(channel));
            }
        }
    }

    pub fn service(&self) {
        self.nic.service();
        self.settle();
    }

    pub fn transmit(&self, channel: u16, bytes: &[u8]) -> Result<Room, SendError> {
        let kernel = self.nic.stack();
        let packet = kernel.map(bytes.to_vec(), Direction::ToCard).unwrap();
        atomically(|| {
            // SAFETY: the packet has the same bytes, and is mapped until it comes back.
            let room =
                unsafe { self.nic.transmit(channel, Frame::new(bytes, packet.address), packet) };
            self.nic.flush(channel);
            room.map_err(|(error, packet)| (error, kernel.unmap(packet)).0)
        })
    }

    /// Slows a send queue down, behind the driver's back.
    pub fn pace_first_channel(&self, kbps: u32) {
        self.set_rate(kbps);
        let mut request = modify_sq_in::request();
        request.set_sqn(self.sim.snapshot().sqs[0].number).unwrap();
        request.set_sq_state(READY).unwrap();
        request.set_modify_bitmask(1);
        request.ctx_mut().set_state(READY).unwrap();
        request.ctx_mut().set_packet_pacing_rate_limit_index(RATE_INDEX);
        self.run(request.as_ref());
    }

    /// Sets that queue's entry of the rate table, or with 0 clears it.
    pub fn set_rate(&self, kbps: u32) {
        let mut request = set_pp_rate_limit_in::request();
        request.set_rate_limit_index(RATE_INDEX);
        request.ctx_mut().set_rate_limit(kbps);
        self.run(request.as_ref());
    }

    fn run(&self, input: &[u8]) {
        // SAFETY: the commands about rates hold no address.
        unsafe { self.nic.function().device().call_unchecked(input, &mut [0; 16]) }.unwrap();
    }

    /// Whether a frame of this length for `to` reaches the stack.
    pub fn receives(&self, to: [u8; 6], len: usize) -> bool {
        let frame = frame(to, len);
        self.sim.card(|card| card.receive(&frame));
        self.settle();
        std::mem::take(&mut self.seen().frames) == [frame]
    }

    /// Frames of the longest length flow both ways, on interrupts alone.
    #[track_caller]
    pub fn assert_working(&self) {
        let Settings { mac, mtu, channels, .. } = self.nic.settings();
        let (len, sent) = (usize::from(mtu) + 14, self.seen().sent);
        assert!(self.seen().link && self.receives(mac, len) && self.receives(mac, 60));
        self.wire.try_iter().for_each(drop);
        for channel in 0..channels {
            self.transmit(channel, &frame([2; 6], len)).unwrap();
            self.settle();
            assert_eq!(self.wire.try_recv().unwrap(), frame([2; 6], len));
        }
        assert_eq!(self.seen().sent, sent + u32::from(channels));
    }

    pub fn statistic(&self, wanted: &str) -> u64 {
        let mut found = None;
        self.nic.statistics(true, &mut |name, value| {
            found = found.or((name.to_string() == wanted).then_some(value));
        });
        found.unwrap()
    }

    /// Unbinds, and checks that nothing is left on the card or in the host.
    #[track_caller]
    pub fn remove(self) {
        self.nic.stop();
        assert!(self.seen().started.is_empty() && !self.seen().link);
        let _ = self.nic.function().device().close();
        self.sim.clear_interrupt_handler();
        drop(self.nic);
        self.sim.assert_clean();
    }
}

pub fn frame(to: [u8; 6], len: usize) -> Vec<u8> {
    let header = [&to[..], &[2, 0, 0, 0, 0, 7, 0x88, 0xb5]].concat();
    header.into_iter().chain((0..=255).cycle()).take(len).collect()
}
