//! The data path. Apart from starting and stopping a channel, nothing here sleeps or allocates.

#![allow(unsafe_code)]

use core::mem;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Release;
use core::time::Duration;

use mlx5_core::heap::Boxed;
use mlx5_core::host::{HostBox, SpinLock};
use mlx5_core::platform::pause;
use mlx5_core::{Error, Platform, Result};
use mlx5_en::raw::{Fault, Frame, RawReceiver, RawSender, SendConfig};
use mlx5_en::{Ethernet, Health, Interrupt, QueueId, ReceiveConfig, SendError};

use super::statistics::{ReceiveCounts, SendCounts};
use super::{Nic, Settings};
use crate::{Level, Stack};

/// How soon a channel that lacks buffers, or whose queue is restarting, is polled again.
const RETRY: Duration = Duration::from_millis(10);
/// How long a channel that stops waits for its frames to leave. A paused link could keep them for ever.
const DRAIN_MS: u32 = 20;

/// The host keeps each half of a channel to one user, apart from an arming that meets the next poll.
/// This only makes that safe to rely on, so the data path never waits for it.
type Exclusive<P, T> = lock_api::Mutex<SpinLock, Option<HostBox<P, T>>>;

/// Whether a send queue takes another frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    /// It does, of any size.
    Left,
    /// The host should hold its frames back until [`Stack::reclaimed`] says that there is room.
    Full,
}

/// Whether a frame that was refused with `error` would be taken if the host copied it into one piece.
/// Such a refusal is not counted as a drop.
#[inline]
pub fn wants_one_piece(error: SendError, frame: &Frame<'_>) -> bool {
    matches!(error, SendError::SplitHeaders | SendError::TooManyFragments)
        && !frame.fragments.is_empty()
}

#[repr(align(64))]
pub struct Channel<P: Platform, S: Stack> {
    polled: Exclusive<P, Polled<P, S>>,
    sender: Exclusive<P, RawSender<P, S::Packet>>,
    pub received: ReceiveCounts,
    pub sent: SendCounts,
    /// It has work for which no interrupt will come.
    pub wants_poll: AtomicBool,
    /// Its queues have to be made again.
    pub broken: AtomicBool,
}

impl<P: Platform, S: Stack> Default for Channel<P, S> {
    fn default() -> Self {
        Self {
            polled: Exclusive::<P, _>::new(None),
            sender: Exclusive::<P, _>::new(None),
            received: ReceiveCounts::default(),
            sent: SendCounts::default(),
            wants_poll: AtomicBool::new(false),
            broken: AtomicBool::new(false),
        }
    }
}

/// What only a poll uses.
struct Polled<P: Platform, S: Stack> {
    receiver: HostBox<P, RawReceiver<P, S::Buffer>>,
    interrupt: Interrupt<P>,
    /// Arming is a write to the card, so a queue is armed again only once it has fired.
    receiver_armed: bool,
    sender_armed: bool,
}

impl<P: Platform, S: Stack> Polled<P, S> {
    #[inline(never)]
    fn create(
        ethernet: &Ethernet<P>,
        vector: u16,
        settings: &Settings,
    ) -> Result<HostBox<P, Self>> {
        let (device, interrupt) = (ethernet.device(), Interrupt::new(ethernet.device(), vector)?);
        let config = ReceiveConfig {
            entries: settings.receive_queue,
            strip_vlan: settings.strip_vlan,
            interrupt: Some(&interrupt),
            ..ReceiveConfig::default()
        };
        let receiver = Boxed::new(ethernet.raw_receiver(&config)?, device.allocator())?;
        let polled = Self { receiver, interrupt, receiver_armed: false, sender_armed: false };
        Boxed::new(polled, device.allocator())
    }

    #[inline(never)]
    fn sender(
        &self,
        ethernet: &Ethernet<P>,
        blocks: u32,
    ) -> Result<HostBox<P, RawSender<P, S::Packet>>> {
        let config = SendConfig { blocks, priority: 0, interrupt: Some(&self.interrupt) };
        Boxed::new(ethernet.raw_sender(&config)?, ethernet.device().allocator())
    }
}

impl<P: Platform, S: Stack> Nic<P, S> {
    fn channel(&self, index: u16) -> Option<&Channel<P, S>> {
        self.channels.get(usize::from(index))
    }

    /// Makes a channel's queues, and returns the receive and the send queue's ids.
    #[inline(never)]
    pub(super) fn start_channel(
        &self,
        index: u16,
        ethernet: &Ethernet<P>,
        settings: &Settings,
    ) -> Result<[QueueId; 2]> {
        let channel = self.channel(index).ok_or(Error::Invalid("there is no such channel"))?;
        let make = || {
            let polled = Polled::<P, S>::create(ethernet, index.wrapping_add(1), settings)?;
            let sender = polled.sender(ethernet, settings.send_queue)?;
            self.stack.start(index, polled.receiver.room(), polled.receiver.buffer_bytes())?;
            Ok::<_, Error>((polled, sender))
        };
        // This ends the queues that a failure has dropped.
        let (polled, sender) = make().inspect_err(|_| _ = ethernet.maintain())?;
        let queues = [polled.receiver.id(), sender.id()];
        channel.broken.store(false, Release);
        self.stack.with_sends_locked(index, || *channel.sender.lock() = Some(sender));
        *channel.polled.lock() = Some(polled);
        // The first poll fills and arms the queues.
        self.stack.request_poll(index);
        Ok(queues)
    }

    #[inline(never)]
    pub(super) fn stop_channel(&self, index: u16) {
        let Some(channel) = self.channel(index) else { return };
        self.stack.pause(index);
        self.drain(index, channel);
        let (polled, mut sender) = (channel.polled.lock().take(), None);
        self.stack.with_sends_locked(index, || sender = channel.sender.lock().take());
        if let Some(mut sender) = sender {
            let mut drop_packet = |packet| {
                channel.sent.dropped.add(1);
                self.stack.complete(index, packet, false);
            };
            self.insist(&mut || sender.end(&mut drop_packet));
        }
        if let Some(mut polled) = polled {
            let mut release = |buffer| self.stack.release(index, buffer);
            self.insist(&mut || polled.receiver.end(&mut release));
        }
        self.stack.finish(index);
    }

    /// Takes back the frames that the card has sent, and gives it a moment for the rest.
    #[inline(never)]
    fn drain(&self, index: u16, channel: &Channel<P, S>) {
        for _ in 0..DRAIN_MS {
            let mut is_sending = false;
            self.with_sender(index, channel, |sender| {
                self.reclaim(index, channel, sender);
                is_sending = !sender.is_idle() && matches!(sender.health(), Health::Working);
            });
            // Reading the card's registers also makes the last doorbell arrive.
            if !is_sending || self.function.device().check_health().is_err() {
                return;
            }
            pause(self.function.platform(), Duration::from_millis(1));
        }
    }

    /// Ends a queue. If the card will not, or there is no memory to ask it, only a reset gets the
    /// stack's memory back, and the next upkeep recovers from that.
    #[inline(never)]
    fn insist(&self, end: &mut dyn FnMut() -> Result<()>) {
        let ended = end();
        if ended.is_err() {
            self.warn("ending a queue", ended);
            if let Err(error) = self.function.device().reset().and_then(|()| end()) {
                self.stack.log(Level::Warning, format_args!("{error}; a queue's buffers are lost"));
            }
            self.stack.request_service(Duration::ZERO);
        }
    }

    /// Posts a frame, which the card sees at the next [`flush`](Self::flush), or gives `packet` back.
    /// The caller holds the channel's lock for sends. Never sleeps.
    ///
    /// # Safety
    ///
    /// As for [`Burst::push`](mlx5_en::raw::Burst::push), until [`Stack::complete`] has `packet`.
    #[inline]
    pub unsafe fn transmit(
        &self,
        index: u16,
        frame: Frame<'_>,
        packet: S::Packet,
    ) -> Result<Room, (SendError, S::Packet)> {
        let Some(channel) = self.channel(index) else {
            return Err((SendError::NotWorking, packet));
        };
        let mut guard = channel.sender.try_lock();
        let Some(sender) = guard.as_mut().and_then(|guard| guard.as_mut()) else {
            channel.sent.refused.add(1);
            return Err((SendError::NotWorking, packet));
        };
        let before = sender.stats().bytes;
        // SAFETY: the caller's promise is passed on.
        if let Err(refusal) = sender.stage(|burst| unsafe { burst.push(frame, packet) }) {
            if !wants_one_piece(refusal.0, &frame) {
                channel.sent.refused.add(1);
            }
            return Err(refusal);
        }
        channel.sent.count(sender.stats().bytes.wrapping_sub(before) as usize, frame.offloads);
        if sender.has_room() {
            return Ok(Room::Left);
        }
        channel.sent.stops.add(1);
        Ok(Room::Full)
    }

    /// Rings the doorbell for the frames that were posted. The caller holds the channel's lock for
    /// sends. Never sleeps.
    #[inline]
    pub fn flush(&self, index: u16) {
        let mut guard = self.channel(index).and_then(|channel| channel.sender.try_lock());
        if let Some(sender) = guard.as_mut().and_then(|guard| guard.as_mut()) {
            sender.flush();
        }
    }

    /// Has the channel's queues made again, because its frames are not completing. Never sleeps.
    pub fn transmit_timed_out(&self, index: u16) {
        if let Some(channel) = self.channel(index) {
            channel.broken.store(true, Release);
            self.stack.request_service(Duration::ZERO);
        }
    }

    /// Delivers up to `budget` frames, takes back what has been sent, and returns the count of frames.
    /// If that is `budget`, the host polls again, and otherwise it [arms](Self::arm). Never sleeps.
    pub fn poll(&self, index: u16, budget: u32) -> u32 {
        let Some(channel) = self.channel(index) else { return 0 };
        // Another processor is arming, and may have raised the interrupt that this poll answers.
        let Some(mut guard) = channel.polled.try_lock() else { return budget };
        let Some(Polled { receiver, .. }) = guard.as_deref_mut() else { return 0 };

        let frames = self.receive(index, channel, receiver, budget);
        let is_filled = self.refill(index, channel, receiver);
        let mut health = [receiver.health(), Health::Working];
        self.with_sender(index, channel, |sender| {
            self.reclaim(index, channel, sender);
            health[1] = sender.health();
        });
        if !is_filled || !health.iter().all(|health| matches!(health, Health::Working)) {
            let broken = health.iter().any(|health| matches!(health, Health::Broken(_)));
            self.ask_for(if broken { &channel.broken } else { &channel.wants_poll });
        }
        frames
    }

    /// Has the channel raise its interrupt when there is more to poll. The host first finishes with
    /// the frames that it has, so that what arrives meanwhile takes one interrupt. Never sleeps.
    pub fn arm(&self, index: u16) {
        let Some(channel) = self.channel(index) else { return };
        // Whoever else has the channel arms it afterwards.
        let mut guard = channel.polled.try_lock();
        let Some(polled) = guard.as_mut().and_then(|guard| guard.as_deref_mut()) else { return };
        let Polled { receiver, interrupt, receiver_armed, sender_armed } = polled;

        let own = receiver.id();
        interrupt.acknowledge(|id| match id == own {
            true => *receiver_armed = false,
            false => *sender_armed = false,
        });
        let mut is_recovering = !mem::replace(receiver_armed, true) && receiver.arm().is_some();
        if !mem::replace(sender_armed, true) {
            self.with_sender(index, channel, |sender| is_recovering |= sender.arm().is_some());
        }
        if is_recovering {
            self.ask_for(&channel.wants_poll);
        }
    }

    #[inline(always)]
    fn with_sender(
        &self,
        index: u16,
        channel: &Channel<P, S>,
        work: impl FnOnce(&mut RawSender<P, S::Packet>),
    ) {
        self.stack.with_sends_locked(index, || {
            let mut guard = channel.sender.try_lock();
            if let Some(sender) = guard.as_mut().and_then(|guard| guard.as_deref_mut()) {
                work(sender);
            }
        });
    }

    /// Sets one of a channel's requests to the upkeep, and has that run soon.
    #[cold]
    fn ask_for(&self, request: &AtomicBool) {
        request.store(true, Release);
        self.stack.request_service(RETRY);
    }

    #[inline(never)]
    fn receive(
        &self,
        index: u16,
        channel: &Channel<P, S>,
        receiver: &mut RawReceiver<P, S::Buffer>,
        budget: u32,
    ) -> u32 {
        receiver.receive(budget, |buffer, outcome| match outcome {
            Ok(frame) => match self.stack.deliver(index, buffer, &frame) {
                true => channel.received.count(&frame),
                false => channel.received.dropped.add(1),
            },
            Err(fault) => {
                channel.received.errors.add((fault != Fault::Flushed).into());
                self.stack.release(index, buffer);
            }
        })
    }

    /// Returns whether the stack had all the buffers that there was room for.
    #[inline(never)]
    fn refill(
        &self,
        index: u16,
        channel: &Channel<P, S>,
        receiver: &mut RawReceiver<P, S::Buffer>,
    ) -> bool {
        let room = receiver.room();
        let filled = room == 0
            || receiver.refill(|queue| {
                (0..room).all(|_| {
                    let Some((address, buffer)) = self.stack.allocate(index) else { return false };
                    // SAFETY: `Stack::allocate` promises what this asks.
                    let pushed = unsafe { queue.push(address, buffer) };
                    pushed.map_err(|buffer| self.stack.release(index, buffer)).is_ok()
                })
            });
        channel.received.starved.add((!filled).into());
        filled
    }

    #[inline(never)]
    fn reclaim(&self, index: u16, channel: &Channel<P, S>, sender: &mut RawSender<P, S::Packet>) {
        sender.complete(|packet, outcome| {
            match outcome {
                Ok(()) => {}
                Err(Fault::Flushed) => channel.sent.dropped.add(1),
                Err(_) => channel.sent.errors.add(1),
            }
            self.stack.complete(index, packet, outcome.is_ok());
        });
        self.stack.reclaimed(index, sender.has_room());
    }
}
