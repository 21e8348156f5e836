//! The send queue of a QP. Nothing here sleeps.

#![allow(unsafe_code)]

use mlx5_core::heap::{Fifo, Wheel};
use mlx5_core::queue::{ListEntry, SendBatch, SendRing, Sge, rarely};
use mlx5_core::{Device, MLX5_CAP_GEN, Platform, Result};
use mlx5_ifc::ring::FlagsWord;

use crate::cq::Tag;
use crate::fast_region::{KeyChange, SharedKeys};
use crate::posting::{Holder, Ledger};
use crate::request::{Data, class};
use crate::{
    Buffer, BufferList, Completion, FastRegion, Operation, PostError, Rejected, SendFlags,
};

/// The fence with which a request waits for the key changes before it.
const AFTER_KEY_CHANGE: u32 = FlagsWord::new().with_fence(1).into_bits();
const _: () = assert!(SendFlags::FENCE.0 >> 2 == AFTER_KEY_CHANGE);

/// Beyond every position.
const NO_POSITION: u64 = u64::MAX;

/// What a send queue accepts.
#[derive(Clone, Copy)]
pub(crate) struct SendLimits {
    /// The classes of operation that the QP has.
    pub classes: u8,
    pub buffers: u8,
    pub least_headers: u8,
    pub inline_bytes: u16,
}

/// The send queue of a QP.
// In this order, all that a post needs is together.
#[repr(C)]
pub struct SendQueue<P: Platform> {
    ledger: Ledger<P>,
    limits: SendLimits,
    /// `limits.classes`, or none while the QP cannot send.
    allowed: u8,
    /// The position after the last key change, whose request has to wait for it.
    fenced: u64,
    tag: Tag,
    ring: SendRing<P>,
    registrations: Registrations<P>,
}

/// The keys that outstanding requests will fill. The card finds them by number, so none may be
/// destroyed, and its number reused, before its request has run.
struct Registrations<P: Platform> {
    device: Device<P>,
    keys: Fifo<(u32, SharedKeys<P>), P::Allocator>,
}

impl<P: Platform> Drop for Registrations<P> {
    /// A QP that was dropped and not destroyed may still run them.
    fn drop(&mut self) {
        while let Some((_, keys)) = self.keys.pop() {
            keys.pin();
        }
    }
}

impl<P: Platform> SendQueue<P> {
    #[inline(never)]
    pub(crate) fn new(
        device: &Device<P>,
        ring: SendRing<P>,
        tag: Tag,
        limits: SendLimits,
    ) -> Result<Self> {
        let blocks = ring.blocks() as usize;
        // A block has room for four buffers at most, and a registration takes three blocks.
        let registrations = if limits.classes & class::CONNECTED == 0 { 0 } else { blocks / 3 };
        Ok(Self {
            ledger: Ledger::<P>::new(ring.blocks(), limits.buffers.min(4), device.allocator())?,
            registrations: Registrations {
                device: device.clone(),
                keys: Fifo::new(registrations, device.allocator())?,
            },
            ring,
            tag,
            limits,
            allowed: 0,
            fenced: NO_POSITION,
        })
    }

    /// The most requests that can be outstanding, if each is of the smallest size.
    pub fn capacity(&self) -> u32 {
        self.ring.blocks()
    }

    /// Whether no request is outstanding.
    pub fn is_idle(&self) -> bool {
        self.ring.outstanding() == 0
    }

    /// Starts a run of requests that share one doorbell, which rings when the batch is dropped.
    #[inline(always)]
    pub fn batch(&mut self) -> Sends<'_, P> {
        if let Some(waiting) = self.ledger.waiting(self.ring.oldest(), self.ring.next()) {
            self.ring.leave(waiting);
        }
        let ended = self.ring.oldest();
        let batch = self.ring.batch();
        let (ids, holder) = self.ledger.open(ended);
        Sends {
            batch,
            ids,
            holder,
            limits: self.limits,
            allowed: self.allowed,
            fenced: &mut self.fenced,
            registrations: &mut self.registrations,
        }
    }

    /// Ends the request that `completion` names and every one before it, and returns its id;
    /// `None` if the completion is not this queue's.
    #[inline(always)]
    pub fn complete(&mut self, completion: &Completion<'_>) -> Option<u64> {
        if completion.tag() != self.tag || !completion.is_send() {
            return None;
        }
        let position = self.ring.complete(completion.descriptor().wqe_counter())?;
        if !self.registrations.keys.is_empty() {
            self.release_keys();
        }
        Some(self.ledger.id(position))
    }

    /// Gives back the oldest buffer whose request has ended.
    #[inline(always)]
    pub fn take_buffer(&mut self) -> Option<Buffer<P>> {
        self.ledger.take(self.ring.oldest())
    }

    /// As [`Qp::flush`](crate::Qp::flush). The queue takes no more requests afterwards.
    #[cold]
    pub fn flush(&mut self, mut each: impl FnMut(u64)) {
        if !self.registrations.device.is_stopped() {
            return;
        }
        self.set_ready(false);
        while let Some(position) = self.ring.complete(self.ring.oldest() as u16) {
            each(self.ledger.id(position));
        }
        self.release_keys();
    }

    #[cold]
    fn release_keys(&mut self) {
        while self
            .registrations
            .keys
            .pop_if(|&(position, _)| !self.ring.is_outstanding(position))
            .is_some()
        {}
    }

    pub(crate) fn tag(&self) -> Tag {
        self.tag
    }

    pub(crate) fn set_ready(&mut self, ready: bool) {
        self.allowed = if ready { self.limits.classes } else { 0 };
    }

    /// Ends every request.
    ///
    /// # Safety
    ///
    /// The QP is in the reset state, or gone.
    pub(crate) unsafe fn reset(&mut self) {
        self.ledger.restart(self.ring.next());
        // SAFETY: the caller's promise is passed on.
        unsafe { self.ring.reset() };
        self.fenced = NO_POSITION;
        self.release_keys();
    }
}

/// Send requests that are being posted. `id` is the caller's own, and comes back from
/// [`SendQueue::complete`].
pub struct Sends<'a, P: Platform> {
    batch: SendBatch<'a, P>,
    /// Not a `WheelAccess`, for which a post has no registers left.
    ids: &'a mut Wheel<u64, P::Allocator>,
    holder: Holder<'a, P>,
    limits: SendLimits,
    allowed: u8,
    fenced: &'a mut u64,
    registrations: &'a mut Registrations<P>,
}

impl<P: Platform> Sends<'_, P> {
    /// Posts a request on `buffers`, which the queue keeps until [`SendQueue::take_buffer`].
    #[inline(always)]
    pub fn post<L: BufferList<P>>(
        &mut self,
        id: u64,
        operation: Operation<'_>,
        flags: SendFlags,
        buffers: L,
    ) -> Result<(), Rejected<L>> {
        let position = self.batch.next_position();
        // SAFETY: a buffer's key reaches only memory that stays allocated as long as the key, and
        // that is never borrowed as a slice.
        match unsafe { self.post_data(id, operation, flags, Data::List(buffers.as_ref())) } {
            Ok(()) => self.holder.hold(position, buffers),
            Err(error) => return Err(Rejected { error, buffers }),
        }
        Ok(())
    }

    /// Posts a send or write whose data is copied into the request.
    #[inline(always)]
    pub fn post_inline(
        &mut self,
        id: u64,
        operation: Operation<'_>,
        flags: SendFlags,
        bytes: &[u8],
    ) -> Result<(), PostError> {
        // SAFETY: the request names no local memory.
        unsafe { self.post_data::<Sge>(id, operation, flags, Data::Inline(bytes)) }
    }

    /// Posts a request on memory that the caller manages.
    ///
    /// # Safety
    ///
    /// The card may read `list`, or for a read or an atomic write it, until the request has
    /// completed or the QP was reset or destroyed. Dropping the QP is not enough.
    #[inline(always)]
    pub unsafe fn post_raw(
        &mut self,
        id: u64,
        operation: Operation<'_>,
        flags: SendFlags,
        list: &[Sge],
    ) -> Result<(), PostError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.post_data(id, operation, flags, Data::List(list)) }
    }

    /// Makes the key of `region`, which must be invalid, reach what it was last mapped to. Later
    /// requests of this queue can use it.
    #[inline(always)]
    pub fn register(
        &mut self,
        id: u64,
        flags: SendFlags,
        region: &FastRegion<P>,
    ) -> Result<(), PostError> {
        let (change, keys) =
            region.registration(&self.registrations.device).ok_or(PostError::WrongData)?;
        self.admit(class::CONNECTED)?;
        if self.registrations.keys.room() == 0 {
            return Err(PostError::Full);
        }
        let position = self.change_key(id, flags, change)?;
        let _ = self.registrations.keys.push((position, keys));
        Ok(())
    }

    /// Makes a fast key reach nothing.
    #[inline(always)]
    pub fn invalidate(&mut self, id: u64, flags: SendFlags, key: u32) -> Result<(), PostError> {
        self.admit(class::CONNECTED)?;
        self.change_key(id, flags, &KeyChange::invalidation(key)).map(drop)
    }

    #[inline(always)]
    fn change_key(
        &mut self,
        id: u64,
        flags: SendFlags,
        change: &KeyChange,
    ) -> Result<u32, PostError> {
        const STRONG: FlagsWord = FlagsWord::new().with_fence(3);
        let flags = match MLX5_CAP_GEN!(self.registrations.device, umr_fence) {
            2 => Self::flags(flags, self.is_fenced()),
            1 => Self::flags(flags, true),
            _ => FlagsWord::from_bits(flags.0 & !SendFlags::FENCE.0 | STRONG.into_bits()),
        };
        // SAFETY: an invalidation reaches nothing, and `register` keeps a registration's keys.
        let position =
            self.batch.lend(|batch| unsafe { change.post(batch, flags) }).ok_or(PostError::Full)?;
        *self.fenced = self.batch.next_position().into();
        *self.ids.at(position as usize) = id;
        Ok(position)
    }

    #[inline(always)]
    fn admit(&self, class: u8) -> Result<(), PostError> {
        match (self.allowed & class, self.limits.classes & class) {
            (0, 0) => Err(PostError::WrongOperation),
            (0, _) => Err(PostError::NotReady),
            _ => Ok(()),
        }
    }

    /// Whether the next request follows a key change.
    #[inline(always)]
    fn is_fenced(&self) -> bool {
        *self.fenced == self.batch.next_position().into()
    }

    /// The caller's own fence is the stronger one, and includes the other.
    #[inline(always)]
    fn flags(flags: SendFlags, after_key_change: bool) -> FlagsWord {
        if after_key_change {
            rarely();
            let own = flags.0 & SendFlags::FENCE.0;
            // Without a branch, which the compiler would otherwise test first.
            return FlagsWord::from_bits(flags.0 | AFTER_KEY_CHANGE & !(own >> 2));
        }
        FlagsWord::from_bits(flags.0)
    }

    /// # Safety
    ///
    /// As for [`post_raw`](Self::post_raw).
    #[inline(always)]
    unsafe fn post_data<S: ListEntry>(
        &mut self,
        id: u64,
        operation: Operation<'_>,
        flags: SendFlags,
        data: Data<'_, S>,
    ) -> Result<(), PostError> {
        self.admit(operation.class())?;
        match data {
            Data::List(list) if list.len() > self.limits.buffers.into() => {
                return Err(PostError::TooLong);
            }
            Data::Inline(bytes) if bytes.len() > self.limits.inline_bytes.into() => {
                return Err(PostError::TooLong);
            }
            _ if !operation.suits(&data, self.limits.least_headers.into()) => {
                return Err(PostError::WrongData);
            }
            _ => {}
        }
        let flags = Self::flags(flags, self.is_fenced());
        // SAFETY: the caller's promise is passed on.
        let position = unsafe { operation.post(&mut self.batch, flags, data) }?;
        *self.ids.at(position as usize) = id;
        Ok(())
    }
}
