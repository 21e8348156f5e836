//! The producer's side of a send queue, for Ethernet and RDMA alike. Nothing here sleeps.

#![allow(unsafe_code)]

use core::mem::ManuallyDrop;

use mlx5_ifc::ring::{
    ControlSegment, FlagsWord, OperationWord, QueueWord, SEGMENT, SEND_BLOCK, uar,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{ListEntry, named_position};
use crate::bus::BarPage;
use crate::dma::{RecordWord, Ring, RingAccess};
use crate::{Error, Object, Platform, Result};

/// The longest request, in segments, that its size field can state.
pub const MOST_SEGMENTS: usize = 63;
/// Completions carry 16 bits of a position, which has to be unambiguous.
const MOST_BLOCKS: u32 = 1 << 15;
const SEGMENTS_PER_BLOCK: usize = SEND_BLOCK / SEGMENT;

/// What the first segment of a request says, beyond its place and size.
#[derive(Clone, Copy, Debug)]
pub struct RequestControl {
    /// One of [`wqe_opcode`](mlx5_ifc::ring::wqe_opcode).
    pub opcode: u8,
    /// Signalling and fences.
    pub flags: FlagsWord,
    /// Immediate data or a memory key.
    pub immediate: u32,
}

/// A ring of 64-byte blocks. Positions count blocks, and wrap at 2 to the 32.
// What a completion needs comes first, to share a cache line with its queue's own fields.
#[repr(C)]
pub struct SendRing<P: Platform> {
    head: u32,
    tail: u32,
    /// The most blocks that may be outstanding. No more ever are.
    room: u32,
    /// A [`QueueWord`] without a size.
    queue: u32,
    blocks: u32,
    ring: Ring<P>,
    record: RecordWord<P>,
    doorbells: BarPage<P>,
}

impl<P: Platform> SendRing<P> {
    /// The ring of `queue`, which was created with these two buffers.
    ///
    /// # Safety
    ///
    /// The queue is new, and it is the only one on this ring and on the record's send counter.
    pub unsafe fn new(queue: &Object<P>, ring: Ring<P>, record: RecordWord<P>) -> Result<Self> {
        let blocks = (ring.buffer().len() / SEND_BLOCK) as u64;
        let blocks =
            Error::check_range("the blocks of a send queue", blocks, 1, MOST_BLOCKS)? as u32;
        let doorbells = queue.device().doorbells()?;
        let queue = QueueWord::new().with_number(queue.number() & 0xff_ffff).into_bits();
        Ok(Self { ring, record, doorbells, queue, blocks, room: blocks, head: 0, tail: 0 })
    }

    /// The size of the ring in blocks.
    #[inline]
    pub fn blocks(&self) -> u32 {
        self.blocks
    }

    /// The blocks that are posted and not known to be complete.
    #[inline]
    pub fn outstanding(&self) -> u32 {
        self.head.wrapping_sub(self.tail)
    }

    /// Whether the request at `position` is still outstanding.
    #[inline]
    pub fn is_outstanding(&self, position: u32) -> bool {
        position.wrapping_sub(self.tail) < self.outstanding()
    }

    /// Starts a run of requests that share one doorbell.
    #[inline(always)]
    pub fn batch(&mut self) -> SendBatch<'_, P> {
        let (head, limit) = (self.head, self.tail.wrapping_add(self.room));
        SendBatch { owner: self, head, limit, doorbell: 0 }
    }

    /// Asks for a completion of the newest request, which is at `position`, and rings the doorbell
    /// for all that were [deferred](SendBatch::defer).
    ///
    /// # Safety
    ///
    /// The newest request starts at `position`, and was deferred.
    #[inline(always)]
    pub unsafe fn signal_and_ring(&mut self, position: u32) {
        const FLAGS: usize = core::mem::offset_of!(ControlSegment, flags);
        const SIGNALED: u32 = FlagsWord::new().with_signaled(true).into_bits();
        let mut ring = self.ring.access();
        let mut request = ring.line(byte_of(position));
        request.store(FLAGS, request.load::<u32>(FLAGS) | SIGNALED.to_be());
        let word = u64::from_be(request.load(0));
        self.ring_doorbell(self.head, word);
    }

    /// The requests, then the record, then the doorbell: the card must see them in that order.
    ///
    /// Out of line, this keeps a batch's `drop` so small that it is inlined even where a panic
    /// unwinds. Otherwise the whole batch would have to be in memory.
    #[inline(never)]
    fn ring_doorbell(&mut self, head: u32, word: u64) {
        self.head = head;
        self.doorbells.platform().write_barrier();
        self.record.publish(head & 0xffff);
        self.doorbells.write64::<{ uar::SEND }>(word);
    }

    /// Frees the blocks up to and including the request that a completion's `wqe_counter` names,
    /// and returns that request's position; `None` if no such request is outstanding.
    #[inline(always)]
    pub fn complete(&mut self, wqe_counter: u16) -> Option<u32> {
        const SIZE: usize = core::mem::offset_of!(ControlSegment, flags) - 1;
        let position = named_position(self.head, self.tail, wqe_counter)?;
        let left = self.head.wrapping_sub(position);
        let mut ring = self.ring.access();
        let request = ring.line(byte_of(position));
        // A request carries its own position, which a block in the middle of one does not.
        if OperationWord::from_bits(u32::from_be(request.load(0))).index() != wqe_counter {
            return None;
        }
        let segments: u8 = request.load(SIZE);
        self.tail = position.wrapping_add(blocks_of(segments.max(1).into()).min(left));
        Some(position)
    }

    /// The position of the oldest outstanding block, or of the next request if there is none.
    #[inline(always)]
    pub fn oldest(&self) -> u32 {
        self.tail
    }

    /// The position that the next request will have.
    #[inline(always)]
    pub fn next(&self) -> u32 {
        self.head
    }

    /// From now on makes the ring full that many blocks sooner than its size does.
    #[inline(always)]
    pub fn leave(&mut self, blocks: u32) {
        self.room = self.blocks.saturating_sub(blocks).max(self.outstanding());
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

#[inline(always)]
fn byte_of(position: u32) -> usize {
    (position as usize).wrapping_mul(SEND_BLOCK)
}

#[inline(always)]
fn blocks_of(segments: usize) -> u32 {
    (segments.wrapping_add(SEGMENTS_PER_BLOCK - 1) / SEGMENTS_PER_BLOCK) as u32
}

/// Requests that are being posted. The doorbell rings when the batch is dropped.
pub struct SendBatch<'a, P: Platform> {
    owner: &'a mut SendRing<P>,
    head: u32,
    limit: u32,
    /// The first eight bytes of the last request.
    doorbell: u64,
}

impl<P: Platform> SendBatch<'_, P> {
    /// Posts a request of `segments` segments, of which `fill` writes all but the first, and
    /// returns its position. `None` means that the ring has no room, or that no request is that long.
    ///
    /// # Safety
    ///
    /// `fill` writes every segment from 1 to below `segments` and no other. The memory that they
    /// name is fit for the operation until the request completes or the queue is reset or gone.
    #[inline(always)]
    pub unsafe fn post(
        &mut self,
        control: RequestControl,
        segments: usize,
        fill: impl FnOnce(&mut Segments<'_>),
    ) -> Option<u32> {
        let (position, blocks) = (self.head, blocks_of(segments));
        if !(1..=MOST_SEGMENTS).contains(&segments) || blocks > self.limit.wrapping_sub(position) {
            return None;
        }
        let mut request = Segments { ring: self.owner.ring.access(), start: byte_of(position) };
        fill(&mut request);

        // This is a `ControlSegment`, made in two registers once `fill` no longer needs them.
        const INDEX: u64 = (OperationWord::new().with_index(1).into_bits() as u64) << 32;
        const OPCODE: u64 = (OperationWord::new().with_opcode(1).into_bits() as u64) << 32;
        self.doorbell = u64::from(position as u16).wrapping_mul(INDEX)
            | u64::from(control.opcode).wrapping_mul(OPCODE)
            | u64::from(self.owner.queue | segments as u32);
        let flags = u64::from(control.flags.into_bits()) << 32 | u64::from(control.immediate);
        request.put(0, [self.doorbell.to_be(), flags.to_be()]);
        self.head = position.wrapping_add(blocks);
        Some(position)
    }

    /// Keeps the requests so far from ringing the doorbell. The next ring covers them too.
    #[inline(always)]
    pub fn defer(&mut self) {
        self.owner.head = self.head;
    }

    /// The position that the next request will have.
    #[inline(always)]
    pub fn next_position(&self) -> u32 {
        self.head
    }

    /// Lends the batch to a function that is not inlined. Lending `self` itself would give it an
    /// address, and the loop around the call could no longer keep it in registers.
    #[inline(always)]
    pub fn lend<R>(&mut self, post: impl FnOnce(&mut SendBatch<'_, P>) -> R) -> R {
        let mut copy = ManuallyDrop::new(SendBatch { owner: &mut *self.owner, ..*self });
        let outcome = post(&mut copy);
        (self.head, self.doorbell) = (copy.head, copy.doorbell);
        outcome
    }
}

impl<P: Platform> Drop for SendBatch<'_, P> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.head != self.owner.head {
            self.owner.ring_doorbell(self.head, self.doorbell);
        }
    }
}

/// The 16-byte segments of one request, which may wrap around the end of the ring.
pub struct Segments<'a> {
    ring: RingAccess<'a>,
    start: usize,
}

impl Segments<'_> {
    /// Writes segment `index`.
    #[inline(always)]
    pub fn put<T: IntoBytes + Immutable>(&mut self, index: usize, segment: T) {
        const { assert!(size_of::<T>() == SEGMENT) };
        // Two stores, however many fields the segment has.
        self.store(index, <[u64; 2]>::read_from_bytes(segment.as_bytes()).unwrap_or_default());
    }

    #[inline(always)]
    fn store<T: IntoBytes + Immutable>(&mut self, index: usize, segment: T) {
        let offset = index.wrapping_mul(SEGMENT);
        if index < SEGMENTS_PER_BLOCK {
            self.ring.line(self.start).store(offset, segment);
        } else {
            self.ring.store(self.start.wrapping_add(offset), segment);
        }
    }

    /// Writes a gather list from segment `first` on.
    #[inline(always)]
    pub fn put_list(&mut self, first: usize, list: &[impl ListEntry]) {
        if let [only] = list {
            return self.store(first, only.segment());
        }
        let start = self.start.wrapping_add(first.wrapping_mul(SEGMENT));
        self.ring.store_each(start, list, ListEntry::segment);
    }

    /// Writes bytes from byte `offset` of the request on.
    #[inline(always)]
    pub fn put_bytes(&mut self, offset: usize, bytes: &[u8]) {
        if offset.saturating_add(bytes.len()) <= SEND_BLOCK {
            self.ring.line(self.start).copy_in(offset, bytes);
        } else {
            self.ring.copy_in(self.start.wrapping_add(offset), bytes);
        }
    }
}
