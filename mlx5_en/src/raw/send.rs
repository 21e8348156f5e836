//! A send queue over the host's buffers.

#![allow(unsafe_code)]

use core::mem;
use core::time::Duration;

use mlx5_core::dma::DmaBuffer;
use mlx5_core::queue::{MOST_SEGMENTS, SendRing, rarely};
use mlx5_core::{Platform, Result};
use mlx5_ifc::ring::{SEGMENT, SEND_BLOCK};

use super::contexts::Contexts;
use super::frame::Abilities;
use super::health::Supervisor;
use super::{Burst, Fault, Health};
use crate::{Ethernet, Interrupt, QueueId};

/// The blocks of the longest request.
const MOST_BLOCKS: u32 = (MOST_SEGMENTS * SEGMENT).div_ceil(SEND_BLOCK) as u32;

/// What a send queue is made with.
pub struct SendConfig<'a, P: Platform> {
    /// The least size of its ring, 16 to 32,768. A plain frame takes one block; one with inlined IP
    /// headers or a few fragments two; and none more than 16.
    pub blocks: u32,
    /// The priority, 0 to 7, that its frames have unless the port trusts their DSCP.
    pub priority: u8,
    /// The vector that it raises when it is armed. Without one it is only polled.
    pub interrupt: Option<&'a Interrupt<P>>,
}

impl<P: Platform> Default for SendConfig<'_, P> {
    fn default() -> Self {
        Self { blocks: 1024, priority: 0, interrupt: None }
    }
}

/// What a send queue has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SendStats {
    /// Frames posted. A segment for LSO counts once.
    pub frames: u64,
    /// Their bytes, as the host gave them.
    pub bytes: u64,
    /// Those of them that came back with a [`Fault`].
    pub faults: u64,
    /// The times that the queue went through reset.
    pub restarts: u64,
}

/// A send queue whose frames each carry a `T`.
pub struct RawSender<P: Platform, T> {
    ring: SendRing<P>,
    contexts: Contexts<P, T>,
    pub(super) supervisor: Supervisor<P>,
    /// The position of the newest request, until the doorbell has rung for it.
    unannounced: Option<u32>,
    abilities: Abilities,
    lkey: u32,
    pub(super) stats: SendStats,
}

impl<P: Platform> Ethernet<P> {
    /// Makes a send queue for buffers that the host owns.
    pub fn raw_sender<T>(&self, config: &SendConfig<'_, P>) -> Result<RawSender<P, T>> {
        RawSender::create(self, config, None)
    }
}

impl<P: Platform, T> RawSender<P, T> {
    #[inline(always)]
    pub(crate) fn create(
        interface: &Ethernet<P>,
        config: &SendConfig<'_, P>,
        pool: Option<&DmaBuffer<P>>,
    ) -> Result<Self> {
        mlx5_core::Error::check_range(
            "the blocks of a send queue",
            config.blocks,
            MOST_BLOCKS,
            1 << 15,
        )?;
        let (attached, ring) = interface.add_send_queue(config, pool)?;
        Ok(Self {
            contexts: Contexts::new(interface.device(), ring.blocks())?,
            supervisor: Supervisor::new(attached)?,
            ring,
            unannounced: None,
            abilities: Abilities::of(&interface.common),
            lkey: interface.common.lkey,
            stats: SendStats::default(),
        })
    }

    /// Its name in calls to its [`Ethernet`].
    pub fn id(&self) -> QueueId {
        self.supervisor.attached.id
    }

    /// Whether it carries frames.
    pub fn health(&self) -> Health {
        self.supervisor.health()
    }

    /// What it has done.
    pub fn stats(&self) -> SendStats {
        self.stats
    }

    /// Whether no frame is outstanding, and no recovery is under way.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.ring.outstanding() == 0 && !self.supervisor.needs_attention()
    }

    /// Whether it works and has room for any one frame. A kernel stops its queue on `false`.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.supervisor.is_working()
            && self.ring.blocks().wrapping_sub(self.ring.outstanding()) >= MOST_BLOCKS
    }

    /// Lets `fill` push frames, and then [flushes](Self::flush) them.
    #[inline(always)]
    pub fn send<R>(&mut self, fill: impl FnOnce(&mut Burst<'_, P, T>) -> R) -> R {
        let outcome = self.stage(fill);
        self.flush();
        outcome
    }

    /// [`send`](Self::send) without the flush, for a host that knows that more frames follow at
    /// once, as Linux's `xmit_more` says. It has to flush before it waits for room.
    #[inline(always)]
    pub fn stage<R>(&mut self, fill: impl FnOnce(&mut Burst<'_, P, T>) -> R) -> R {
        let Self { ring, contexts, supervisor, abilities, lkey, .. } = self;
        let mut burst = Burst::new(ring, contexts, supervisor, abilities, *lkey);
        let outcome = fill(&mut burst);
        if let Some(staged) = burst.finish() {
            self.unannounced = Some(staged.newest);
            self.stats.frames = self.stats.frames.wrapping_add(staged.frames.into());
            self.stats.bytes = self.stats.bytes.wrapping_add(staged.bytes);
        }
        outcome
    }

    /// Rings the doorbell for the frames of every burst since the last time, and asks for one
    /// completion for them all.
    #[inline(always)]
    pub fn flush(&mut self) {
        if let Some(newest) = self.unannounced.take_if(|_| self.supervisor.is_working()) {
            // SAFETY: every burst defers its requests, and records the newest.
            unsafe { self.ring.signal_and_ring(newest) };
        }
    }

    /// Gives back the contexts of the frames that are done, oldest first, and returns their count.
    /// It also takes a failed queue a step towards working again.
    #[inline(always)]
    pub fn complete(&mut self, mut each: impl FnMut(T, Result<(), Fault>)) -> u32 {
        let (ring, mut failed) = (&mut self.ring, false);
        let first = ring.oldest();
        // The first request that was not sent, and why. Those after it are flushed.
        let mut lost = None;
        self.supervisor.attached.cq.poll(
            u32::MAX,
            #[inline(always)]
            |entry| {
                // A completion stands for the requests before its own too.
                let earliest = ring.oldest();
                let Some(named) = ring.complete(entry.wqe_counter()) else { return failed = true };
                if let Some(fault) = entry.failure().map(Fault::from_syndromes) {
                    failed = true;
                    lost.get_or_insert((
                        if fault == Fault::Flushed { earliest } else { named },
                        fault,
                    ));
                }
            },
        );
        let mut end = ring.oldest();
        let (lost, mut fault) = lost.unwrap_or((end, Fault::Flushed));
        if failed || self.supervisor.needs_attention() {
            end = end.wrapping_add(self.recover(failed));
        }

        let sent = self.contexts.take_each(first, lost, |context| each(context, Ok(())));
        if lost == end {
            return sent;
        }
        rarely();
        let failed = self.contexts.take_each(lost, end, |context| {
            each(context, Err(mem::replace(&mut fault, Fault::Flushed)))
        });
        self.stats.faults = self.stats.faults.wrapping_add(failed.into());
        sent.wrapping_add(failed)
    }

    /// Returns the count of outstanding blocks that a reset has ended.
    #[cold]
    #[inline(never)]
    fn recover(&mut self, failed: bool) -> u32 {
        if failed {
            self.supervisor.suspect(true);
        }
        let mut ended = 0;
        let mut reset = || {
            ended = self.ring.outstanding().max(ended);
            // SAFETY: the supervisor calls this while the queue is in reset.
            unsafe { self.ring.reset() };
            self.unannounced = None;
            self.stats.restarts = self.stats.restarts.wrapping_add(1);
        };
        // SAFETY: the ring is reset first.
        unsafe { self.supervisor.attend(&mut reset) };
        // After a false alarm, the frames that were held back meanwhile are still there.
        self.flush();
        ended
    }

    /// Asks for an interrupt at the next completion, which comes at once if one is waiting.
    ///
    /// `Some` means that recovery is under way, which raises none: poll again after that long.
    #[must_use]
    pub fn arm(&mut self) -> Option<Duration> {
        self.supervisor.arm()
    }

    /// Ends the queue, and gives back the contexts of the frames that had not completed. If that
    /// fails, the card may still read them, and they are leaked. May sleep.
    pub fn destroy(mut self, mut each: impl FnMut(T)) -> Result<()> {
        self.end(&mut each)
    }

    /// [`destroy`](Self::destroy) that keeps the contexts if it fails, so that it can be called again
    /// once the card has been [reset](mlx5_core::Device::reset). May sleep.
    pub fn end(&mut self, each: &mut dyn FnMut(T)) -> Result<()> {
        self.supervisor.end().map(|()| self.contexts.drain(self.ring.oldest(), each))
    }
}
