//! The receive queue of a QP. Nothing here sleeps.

#![allow(unsafe_code)]

use mlx5_core::heap::WheelAccess;
use mlx5_core::queue::{ListEntry, ReceiveBatch, ReceiveRing, Sge};
use mlx5_core::{Device, Platform, Result};

use crate::cq::Tag;
use crate::posting::{Holder, Ledger};
use crate::{Buffer, BufferList, Completion, PostError, Rejected};

/// The receive queue of a QP.
// In this order, all that a completion needs is together.
#[repr(C)]
pub struct ReceiveQueue<P: Platform> {
    ledger: Ledger<P>,
    tag: Tag,
    ring: ReceiveRing<P>,
    device: Device<P>,
}

impl<P: Platform> ReceiveQueue<P> {
    pub(crate) fn new(device: &Device<P>, ring: ReceiveRing<P>, tag: Tag) -> Result<Self> {
        let shape = ring.shape();
        let ledger = Ledger::<P>::new(shape.entries(), shape.segments() as u8, device.allocator())?;
        Ok(Self { ring, tag, ledger, device: device.clone() })
    }

    /// The most requests that can be outstanding.
    pub fn capacity(&self) -> u32 {
        self.ring.shape().entries()
    }

    /// The requests that are posted and have not completed.
    pub fn outstanding(&self) -> u32 {
        self.ring.outstanding()
    }

    /// Starts a run of requests, of which the card learns when the batch is dropped.
    #[inline(always)]
    pub fn batch(&mut self) -> Receives<'_, P> {
        if let Some(waiting) = self.ledger.waiting(self.ring.oldest(), self.ring.next()) {
            self.ring.leave(waiting);
        }
        let (widest, ended) = (self.ring.shape().segments(), self.ring.oldest());
        let batch = self.ring.batch();
        let (ids, holder) = self.ledger.open(ended);
        Receives { batch, ids: ids.access(), holder, widest }
    }

    /// Ends the request that `completion` names and returns its id; `None` if the completion is
    /// not this queue's.
    #[inline(always)]
    pub fn complete(&mut self, completion: &Completion<'_>) -> Option<u64> {
        if completion.tag() != self.tag || completion.is_send() {
            return None;
        }
        let position = self.ring.complete_at(completion.descriptor().wqe_counter())?;
        Some(self.ledger.id(position))
    }

    /// Gives back the oldest buffer whose request has ended.
    #[inline(always)]
    pub fn take_buffer(&mut self) -> Option<Buffer<P>> {
        self.ledger.take(self.ring.oldest())
    }

    /// As [`Qp::flush`](crate::Qp::flush).
    #[cold]
    pub fn flush(&mut self, mut each: impl FnMut(u64)) {
        if !self.device.is_stopped() {
            return;
        }
        while let Some(position) = self.ring.complete_at(self.ring.oldest() as u16) {
            each(self.ledger.id(position));
        }
    }

    pub(crate) fn tag(&self) -> Tag {
        self.tag
    }

    /// Ends every request.
    ///
    /// # Safety
    ///
    /// The QP is in the reset state.
    pub(crate) unsafe fn reset(&mut self) {
        self.ledger.restart(self.ring.next());
        // SAFETY: the caller's promise is passed on.
        unsafe { self.ring.reset() };
    }
}

/// Receive requests that are being posted. `id` is the caller's own, and comes back from
/// [`ReceiveQueue::complete`].
pub struct Receives<'a, P: Platform> {
    batch: ReceiveBatch<'a, P>,
    ids: WheelAccess<'a, u64>,
    holder: Holder<'a, P>,
    widest: usize,
}

impl<P: Platform> Receives<'_, P> {
    /// Posts `buffers` for one message. The queue keeps them until [`ReceiveQueue::take_buffer`].
    #[inline(always)]
    pub fn post<L: BufferList<P>>(&mut self, id: u64, buffers: L) -> Result<(), Rejected<L>> {
        let position = self.batch.next_position();
        // SAFETY: a buffer's key reaches only memory that stays allocated as long as the key, and
        // that is never borrowed as a slice.
        match unsafe { self.post_list(id, buffers.as_ref()) } {
            Ok(()) => self.holder.hold(position, buffers),
            Err(error) => return Err(Rejected { error, buffers }),
        }
        Ok(())
    }

    /// Posts memory that the caller manages.
    ///
    /// # Safety
    ///
    /// The card may write `list` until the request has completed or the QP was reset or
    /// destroyed. Dropping the QP is not enough.
    #[inline(always)]
    pub unsafe fn post_raw(&mut self, id: u64, list: &[Sge]) -> Result<(), PostError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.post_list(id, list) }
    }

    /// # Safety
    ///
    /// As for [`post_raw`](Self::post_raw).
    #[inline(always)]
    unsafe fn post_list(&mut self, id: u64, list: &[impl ListEntry]) -> Result<(), PostError> {
        // SAFETY: the caller's promise is passed on.
        let position = unsafe { self.batch.post(list) };
        let position = position.ok_or(if list.len() > self.widest {
            PostError::TooLong
        } else {
            PostError::Full
        })?;
        *self.ids.at(position as usize) = id;
        Ok(())
    }
}
