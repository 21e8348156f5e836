//! The producer's side of a receive queue, for Ethernet and RDMA alike. Nothing here sleeps.

#![allow(unsafe_code)]

use mlx5_ifc::ring::{DataSegment, SEGMENT, TERMINATOR_LKEY};

use super::{ListEntry, log_entries, named_position};
use crate::dma::{LINE, RecordWord, Ring, RingAccess};
use crate::{Bus, Caps, Error, Platform, Result};

/// The size of a receive ring and of its entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReceiveShape {
    log_entries: u8,
    log_segments: u8,
}

impl ReceiveShape {
    /// The smallest shape with `entries` entries of `segments` segments, if the card has one
    /// within 2 to the `log_limit` entries.
    pub fn new(caps: &Caps, entries: u32, segments: u32, log_limit: u8) -> Result<Self> {
        let widest = (caps.current.general.max_wqe_sz_rq() / 16).checked_ilog2().unwrap_or(0);
        let log_segments =
            log_entries("the buffers of a receive request", segments, widest.min(7) as u8)?;
        // Counters have 16 bits, and the send ring that may follow has to start on a line.
        let log_entries = log_entries("the size of a receive queue", entries, log_limit.min(15))?;
        let log_line = const { (LINE / SEGMENT).ilog2() as u8 };
        Ok(Self {
            log_entries: log_entries.max(log_line.saturating_sub(log_segments)),
            log_segments,
        })
    }

    /// The base-2 logarithm of the count of entries.
    pub fn log_entries(self) -> u8 {
        self.log_entries
    }

    /// The base-2 logarithm of an entry's size in bytes.
    #[inline]
    pub fn log_stride(self) -> u8 {
        self.log_segments.wrapping_add(4)
    }

    /// The count of entries.
    #[inline]
    pub fn entries(self) -> u32 {
        1u32.wrapping_shl(self.log_entries.into())
    }

    /// The segments in an entry.
    #[inline]
    pub fn segments(self) -> usize {
        1usize.wrapping_shl(self.log_segments.into())
    }

    /// The size of the ring.
    pub fn bytes(self) -> usize {
        self.start_of(self.entries())
    }

    /// The byte at which an entry starts, before it wraps.
    #[inline(always)]
    pub fn start_of(self, entry: u32) -> usize {
        (entry as usize).wrapping_shl(self.log_stride().into())
    }

    /// Writes a scatter list to the entry at byte `start`, from segment `first` on. It must fit.
    #[inline(always)]
    pub fn put_list(
        self,
        ring: &mut RingAccess<'_>,
        start: usize,
        first: usize,
        list: &[impl ListEntry],
    ) {
        let position = |index: usize| start | first.wrapping_add(index).wrapping_mul(SEGMENT);
        match list {
            [only] => ring.store(position(0), only.segment()),
            _ => ring.store_each(position(0), list, ListEntry::segment),
        }
        if first.wrapping_add(list.len()) < self.segments() {
            ring.store(
                position(list.len()),
                DataSegment { lkey: TERMINATOR_LKEY.into(), ..DataSegment::default() },
            );
        }
    }
}

/// A ring that the card consumes in order. Positions count entries, and wrap at 2 to the 32.
// What a completion needs comes first, to share a cache line with its queue's own fields.
#[repr(C)]
pub struct ReceiveRing<P: Platform> {
    head: u32,
    tail: u32,
    /// The most entries that may be outstanding. No more ever are.
    room: u32,
    shape: ReceiveShape,
    ring: Ring<P>,
    record: RecordWord<P>,
    bus: Bus<P>,
}

impl<P: Platform> ReceiveRing<P> {
    /// The ring of a new queue that was created with these two buffers and this shape.
    pub fn new(
        bus: &Bus<P>,
        ring: Ring<P>,
        record: RecordWord<P>,
        shape: ReceiveShape,
    ) -> Result<Self> {
        if ring.buffer().len() != shape.bytes() {
            return Err(Error::Invalid("the ring does not have the size of its shape"));
        }
        Ok(Self { ring, record, bus: bus.clone(), shape, room: shape.entries(), head: 0, tail: 0 })
    }

    /// The size of the ring and of its entries.
    #[inline]
    pub fn shape(&self) -> ReceiveShape {
        self.shape
    }

    /// The requests that are posted and not known to be complete.
    #[inline]
    pub fn outstanding(&self) -> u32 {
        self.head.wrapping_sub(self.tail)
    }

    /// Starts a run of requests that share one update of the doorbell record.
    #[inline(always)]
    pub fn batch(&mut self) -> ReceiveBatch<'_, P> {
        ReceiveBatch {
            ring: self.ring.access(),
            shape: self.shape,
            head: self.head,
            start: self.shape.start_of(self.head),
            limit: self.tail.wrapping_add(self.room),
            published: &mut self.head,
            record: &mut self.record,
            bus: &self.bus,
        }
    }

    /// The position of the oldest outstanding request, or of the next one if there is none.
    #[inline(always)]
    pub fn oldest(&self) -> u32 {
        self.tail
    }

    /// Frees the oldest request, and returns its position; `None` unless there is one, and a
    /// completion's `wqe_counter` names it.
    #[inline(always)]
    pub fn complete_oldest(&mut self, wqe_counter: u16) -> Option<u32> {
        let position = self.tail;
        if position == self.head || position as u16 != wqe_counter {
            return None;
        }
        self.tail = position.wrapping_add(1);
        Some(position)
    }

    /// Posts the list that is still in the next entry. The card learns of it with the next batch.
    ///
    /// # Safety
    ///
    /// The entry's last request has completed, and its buffers are fit for
    /// [`post`](ReceiveBatch::post).
    #[inline(always)]
    pub unsafe fn post_again(&mut self) {
        self.head = self.head.wrapping_add(1);
    }

    /// Frees the requests up to and including the one that a completion's `wqe_counter` names, and
    /// returns its position; `None` if no such request is outstanding.
    #[inline]
    pub fn complete_at(&mut self, wqe_counter: u16) -> Option<u32> {
        let position = named_position(self.head, self.tail, wqe_counter)?;
        self.tail = position.wrapping_add(1);
        Some(position)
    }

    /// The position that the next request will have.
    #[inline(always)]
    pub fn next(&self) -> u32 {
        self.head
    }

    /// From now on makes the ring full that many entries sooner than its size does.
    #[inline(always)]
    pub fn leave(&mut self, entries: u32) {
        self.room = self.shape.entries().saturating_sub(entries).max(self.outstanding());
    }

    /// Forgets every request and starts again at position 0.
    ///
    /// # Safety
    ///
    /// The queue is in the reset state.
    pub unsafe fn reset(&mut self) {
        (self.head, self.tail) = (0, 0);
        self.record.publish(0);
    }
}

/// Requests that are being posted. The card learns of them when the batch is dropped.
pub struct ReceiveBatch<'a, P: Platform> {
    ring: RingAccess<'a>,
    shape: ReceiveShape,
    head: u32,
    /// The byte at which `head`'s entry starts, kept beside it to spare each post a shift.
    start: usize,
    limit: u32,
    published: &'a mut u32,
    record: &'a mut RecordWord<P>,
    bus: &'a Bus<P>,
}

impl<P: Platform> ReceiveBatch<'_, P> {
    /// Posts a scatter list and returns its position. `None` means that the ring is full, or
    /// that the list is longer than an entry.
    ///
    /// # Safety
    ///
    /// The card may write the buffers until the request completes or the queue is reset or gone.
    #[inline(always)]
    pub unsafe fn post(&mut self, list: &[impl ListEntry]) -> Option<u32> {
        let position = self.head;
        if position == self.limit || list.len() > self.shape.segments() {
            return None;
        }
        let start = self.ring.wrap::<DataSegment>(self.start);
        self.shape.put_list(&mut self.ring, start, 0, list);
        self.start = start.wrapping_add(self.shape.start_of(1));
        self.head = position.wrapping_add(1);
        Some(position)
    }

    /// The position that the next request will have.
    #[inline(always)]
    pub fn next_position(&self) -> u32 {
        self.head
    }
}

impl<P: Platform> Drop for ReceiveBatch<'_, P> {
    #[inline(always)]
    fn drop(&mut self) {
        *self.published = self.head;
        self.bus.platform().write_barrier();
        self.record.publish(self.head & 0xffff);
    }
}
