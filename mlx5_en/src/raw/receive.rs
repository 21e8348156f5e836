//! A receive queue over the host's buffers.

#![allow(unsafe_code)]

use core::time::Duration;

use mlx5_core::dma::DmaBuffer;
use mlx5_core::queue::{ReceiveBatch, ReceiveRing, Sge, rarely};
use mlx5_core::{Error, Platform, Result};
use mlx5_ifc::ring::{OwnerByte, cqe_opcode};

use super::contexts::Contexts;
use super::health::Supervisor;
use super::{Fault, Fragment, Health, Received};
use crate::headers::ETHERNET;
use crate::{Ethernet, Interrupt, QueueId};

/// What a receive queue is made with.
pub struct ReceiveConfig<'a, P: Platform> {
    /// The least count of buffers that it holds, up to 32,768.
    pub entries: u32,
    /// The size of each buffer, which limits the MTU from then on. `None` fits the present MTU.
    pub buffer_bytes: Option<u32>,
    /// The most pieces that one buffer is [scattered](Refill::push_scattered) over.
    pub fragments: u32,
    /// Moves a frame's VLAN tag to [`Received::vlan`].
    pub strip_vlan: bool,
    /// The vector that it raises when it is armed. Without one it is only polled.
    pub interrupt: Option<&'a Interrupt<P>>,
}

impl<P: Platform> Default for ReceiveConfig<'_, P> {
    fn default() -> Self {
        Self { entries: 512, buffer_bytes: None, fragments: 1, strip_vlan: false, interrupt: None }
    }
}

pub fn check_buffer_bytes(bytes: u32, longest_frame: u32) -> Result<u32> {
    Error::check_range("the size of a receive buffer", bytes, longest_frame, 1 << 20)
}

/// What a receive queue has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReceiveStats {
    /// Frames received.
    pub frames: u64,
    /// Their bytes.
    pub bytes: u64,
    /// Frames that were lost to a [`Fault`] other than a flush.
    pub faults: u64,
    /// The times that the queue went through reset.
    pub restarts: u64,
}

/// A receive queue whose buffers each carry a `T`. It starts with none.
pub struct RawReceiver<P: Platform, T> {
    ring: ReceiveRing<P>,
    contexts: Contexts<P, T>,
    pub(super) supervisor: Supervisor<P>,
    buffer_bytes: u32,
    lkey: u32,
    pub(super) stats: ReceiveStats,
}

impl<P: Platform> Ethernet<P> {
    /// Makes a receive queue for buffers that the host owns. It gets an even share of the flows.
    pub fn raw_receiver<T>(&self, config: &ReceiveConfig<'_, P>) -> Result<RawReceiver<P, T>> {
        let bytes = config.buffer_bytes.unwrap_or(self.longest_frame());
        RawReceiver::create(self, config, bytes, None).inspect(|_| self.forget_chosen_table())
    }
}

impl<P: Platform, T> RawReceiver<P, T> {
    #[inline(always)]
    pub(crate) fn create(
        interface: &Ethernet<P>,
        config: &ReceiveConfig<'_, P>,
        buffer_bytes: u32,
        pool: Option<&DmaBuffer<P>>,
    ) -> Result<Self> {
        let (attached, ring) = interface.add_receive_queue(config, buffer_bytes, pool)?;
        let parts = Contexts::new(interface.device(), ring.shape().entries())
            .and_then(|contexts| Ok((contexts, Supervisor::new(attached)?)));
        // A queue that nobody has would go on taking its share of the flows.
        let (contexts, supervisor) = parts.inspect_err(|_| _ = interface.maintain())?;
        let (lkey, stats) = (interface.common.lkey, ReceiveStats::default());
        Ok(Self { ring, contexts, supervisor, buffer_bytes, lkey, stats })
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
    pub fn stats(&self) -> ReceiveStats {
        self.stats
    }

    /// The size of its buffers.
    #[inline]
    pub fn buffer_bytes(&self) -> u32 {
        self.buffer_bytes
    }

    /// How many more buffers it takes now: none while it is not working.
    #[inline(always)]
    pub fn room(&self) -> u32 {
        let free = self.ring.shape().entries().wrapping_sub(self.ring.outstanding());
        if self.supervisor.is_working() { free } else { 0 }
    }

    /// Lets `fill` push buffers, and then tells the card of them all at once.
    #[inline(always)]
    pub fn refill<R>(&mut self, fill: impl FnOnce(&mut Refill<'_, P, T>) -> R) -> R {
        fill(&mut Refill {
            working: self.supervisor.is_working(),
            batch: self.ring.batch(),
            contexts: &mut self.contexts,
            buffer_bytes: self.buffer_bytes,
            lkey: self.lkey,
        })
    }

    /// Gives back up to `most` buffers that the card has finished with, oldest first, and returns
    /// their count. It also takes a failed queue a step towards working again, in which all its
    /// other buffers come back as [`Fault::Flushed`], beyond `most` and uncounted.
    #[inline(always)]
    pub fn receive(&mut self, most: u32, mut each: impl FnMut(T, Result<Received, Fault>)) -> u32 {
        // SAFETY: no context is left in its place.
        unsafe {
            self.receive_or_keep(
                most,
                #[inline(always)]
                |place, outcome, _| {
                    if let Some(context) = place.take() {
                        each(context, outcome);
                    }
                    false
                },
            )
        }
    }

    /// [`receive`](Self::receive), where `each` also learns whether the buffer may stay in the
    /// ring for another frame, which costs less than posting it. For that it leaves the context in
    /// its place, and returns `true`.
    ///
    /// # Safety
    ///
    /// `each` does that only when it may, and then as for [`Refill::push`] of that buffer.
    #[inline(always)]
    pub(crate) unsafe fn receive_or_keep(
        &mut self,
        most: u32,
        mut each: impl FnMut(&mut Option<T>, Result<Received, Fault>, bool) -> bool,
    ) -> u32 {
        const FRAME: u8 = OwnerByte::new().with_opcode(cqe_opcode::SEND).into_bits();
        const KIND: u8 = OwnerByte::new().with_opcode(0xf).with_format(3).into_bits();
        // A buffer's entry is the next to be posted if the ring was full until it completed.
        let but_one = self.ring.shape().entries().wrapping_sub(1);
        let (but_one, mut kept) =
            (if self.supervisor.is_working() { but_one } else { u32::MAX }, false);
        let Self { ring, contexts, .. } = self;
        let lengths = self.buffer_bytes.saturating_sub(ETHERNET as u32) as usize;
        let (mut bytes, mut unusable, mut faults, mut misplaced) = (0u64, 0u32, 0u32, 0u32);

        let entries = self.supervisor.attached.cq.poll(
            most,
            #[inline(always)]
            |entry| {
                // The card fills buffers in order. If it names another, it may still have this one.
                let Some(position) = ring.complete_oldest(entry.wqe_counter()) else {
                    rarely();
                    return misplaced = misplaced.wrapping_add(1);
                };
                let place @ Some(_) = contexts.at(position) else { return };
                let frame = Received::decode(&entry);
                let outcome = if entry.last_byte() & KIND == FRAME
                    && frame.bytes().wrapping_sub(ETHERNET) <= lengths
                {
                    bytes = bytes.wrapping_add(frame.bytes() as u64);
                    Ok(frame)
                } else {
                    rarely();
                    let fault = entry.failure().map_or(Fault::Impossible, Fault::from_syndromes);
                    unusable = unusable.wrapping_add(1);
                    faults = faults.wrapping_add((fault != Fault::Flushed).into());
                    Err(fault)
                };
                let may_stay = outcome.is_ok() && ring.outstanding() == but_one;
                if each(place, outcome, may_stay) {
                    // SAFETY: the entry names the buffer that the caller has promised again.
                    unsafe { ring.post_again() };
                    kept = true;
                }
            },
        );

        if kept {
            drop(self.ring.batch());
        }
        let count = entries.wrapping_sub(misplaced);
        self.stats.frames = self.stats.frames.wrapping_add(count.wrapping_sub(unusable).into());
        self.stats.bytes = self.stats.bytes.wrapping_add(bytes);
        if unusable | misplaced != 0 {
            self.stats.faults =
                self.stats.faults.wrapping_add(faults.wrapping_add(misplaced).into());
            self.supervisor.suspect(misplaced > 0);
        }
        // Frames that came before a failure are still good, so they are taken before the reset.
        if self.supervisor.needs_attention() && (entries < most || misplaced > 0) {
            let oldest = self.ring.oldest();
            for step in 0..self.recover() {
                if let place @ Some(_) = self.contexts.at(oldest.wrapping_add(step)) {
                    each(place, Err(Fault::Flushed), false);
                }
            }
        }
        count
    }

    /// Returns the count of outstanding buffers that a reset has ended.
    #[cold]
    #[inline(never)]
    fn recover(&mut self) -> u32 {
        let mut ended = 0;
        let mut reset = || {
            ended = self.ring.outstanding().max(ended);
            // SAFETY: the supervisor calls this while the queue is in reset.
            unsafe { self.ring.reset() };
            self.stats.restarts = self.stats.restarts.wrapping_add(1);
        };
        // SAFETY: the ring is reset first.
        unsafe { self.supervisor.attend(&mut reset) };
        ended
    }

    /// Asks for an interrupt at the next completion, which comes at once if one is waiting.
    ///
    /// `Some` means that recovery is under way, which raises none: poll again after that long.
    #[must_use]
    pub fn arm(&mut self) -> Option<Duration> {
        self.supervisor.arm()
    }

    /// Ends the queue, and gives back the contexts of its buffers. If that fails, the card may
    /// still write them, and they are leaked. May sleep.
    pub fn destroy(mut self, mut each: impl FnMut(T)) -> Result<()> {
        self.end(&mut each)
    }

    /// [`destroy`](Self::destroy) that keeps the contexts if it fails, so that it can be called again
    /// once the card has been [reset](mlx5_core::Device::reset). May sleep.
    pub fn end(&mut self, each: &mut dyn FnMut(T)) -> Result<()> {
        self.supervisor.end().map(|()| self.abandon(each))
    }

    /// Gives back the contexts of buffers that the card may still write.
    pub(crate) fn abandon(&mut self, each: &mut dyn FnMut(T)) {
        self.contexts.drain(self.ring.oldest(), each);
    }

    pub(crate) fn bus(&self) -> &mlx5_core::Bus<P> {
        self.supervisor.attached.common.device.bus()
    }
}

/// Buffers that are being posted.
pub struct Refill<'a, P: Platform, T> {
    batch: ReceiveBatch<'a, P>,
    contexts: &'a mut Contexts<P, T>,
    working: bool,
    buffer_bytes: u32,
    lkey: u32,
}

impl<P: Platform, T> Refill<'_, P, T> {
    /// Posts the buffer at this bus address, or gives `context` back if the queue has no
    /// [room](RawReceiver::room).
    ///
    /// # Safety
    ///
    /// [`buffer_bytes`](RawReceiver::buffer_bytes) bytes there are mapped for this card to write,
    /// and nothing else uses them, until the queue gives `context` back.
    #[inline(always)]
    pub unsafe fn push(&mut self, address: u64, context: T) -> Result<(), T> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.push_scattered([Fragment { address, len: self.buffer_bytes }], context) }
    }

    /// [`push`](Self::push) for a buffer in pieces, such as the pages of a jumbo frame. It also
    /// refuses more pieces than the queue takes, an empty one, and a sum below `buffer_bytes`.
    ///
    /// # Safety
    ///
    /// As for [`push`](Self::push), with each piece.
    #[inline(always)]
    pub unsafe fn push_scattered<const PIECES: usize>(
        &mut self,
        pieces: [Fragment; PIECES],
        context: T,
    ) -> Result<(), T> {
        let entry = |piece: &Fragment| Sge::new(piece.address, piece.len, self.lkey);
        let Some(first) = pieces.first().and_then(entry) else { return Err(context) };
        let (mut list, mut bytes) = ([first; PIECES], 0u32);
        for (place, piece) in list.iter_mut().zip(&pieces) {
            let Some(entry) = entry(piece) else { return Err(context) };
            (*place, bytes) = (entry, bytes.saturating_add(piece.len));
        }
        if !self.working || bytes < self.buffer_bytes {
            return Err(context);
        }
        // SAFETY: the caller's promise is passed on.
        let Some(position) = (unsafe { self.batch.post(&list) }) else { return Err(context) };
        self.contexts.put(position, context);
        Ok(())
    }
}
