//! Receive queues that several QPs share.
//!
//! The card takes requests from a linked list, and completes them in any order. Free entries wait
//! at the list's end, and the last one is never posted, so that the card has a link to follow.

#![allow(unsafe_code)]

use mlx5_core::dma::{RecordWord, Ring};
use mlx5_core::heap::{Boxed, Fifo};
use mlx5_core::host::HostBox;
use mlx5_core::queue::{ListEntry, ReceiveShape, Sge};
use mlx5_core::{
    Commands, Error, Event, Firmware, MLX5_CAP_GEN, Object, Pd, Platform, QueueKind, Result,
    RingPages,
};
use mlx5_ifc::ring::NextSegment;
use mlx5_ifc::{Command, EventType, create_rmp_in, mbox_out, modify_rmp_in};
use zerocopy::IntoBytes;

use crate::{Buffer, BufferList, Completion, PostError, Rejected};

const READY: u8 = 1;

#[derive(Clone, Copy)]
enum Entry {
    Free { next: u16 },
    Posted { id: u64 },
}

/// What can happen to a shared receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SrqEvent {
    /// Fewer requests are left than its limit, which is now off.
    LimitReached,
    /// It is broken.
    Failed,
}

/// A shared receive queue. Only making, destroying and arming one may sleep.
pub struct SharedReceiveQueue<P: Platform> {
    object: Object<P>,
    list: List<P>,
    record: RecordWord<P>,
    /// Each entry's buffers.
    held: HostBox<P, [Option<Buffer<P>>]>,
    finished: Fifo<Buffer<P>, P::Allocator>,
    /// The buffers in `held` and `finished`.
    owned: usize,
}

struct List<P: Platform> {
    ring: Ring<P>,
    shape: ReceiveShape,
    entries: HostBox<P, [Entry]>,
    head: u16,
    tail: u16,
    posted: u16,
}

impl<P: Platform> List<P> {
    fn link(&mut self, entry: u16, next: u16) {
        let position = usize::from(entry).wrapping_shl(self.shape.log_stride().into());
        self.ring
            .access()
            .store(position, NextSegment { next: next.into(), ..NextSegment::default() });
        if let Some(entry) = self.entries.get_mut(usize::from(entry)) {
            *entry = Entry::Free { next };
        }
    }

    /// The first segment of an entry is its link.
    fn widest(&self) -> usize {
        self.shape.segments().wrapping_sub(1)
    }

    #[inline(always)]
    fn post(&mut self, id: u64, list: &[impl ListEntry]) -> Result<u16, PostError> {
        if list.len() > self.widest() {
            return Err(PostError::TooLong);
        }
        let index = self.head;
        let entry = self
            .entries
            .get_mut(usize::from(index))
            .filter(|_| index != self.tail)
            .ok_or(PostError::Full)?;
        let Entry::Free { next } = *entry else { return Err(PostError::Full) };
        *entry = Entry::Posted { id };
        self.shape.put_list(&mut self.ring.access(), self.shape.start_of(index.into()), 1, list);
        (self.head, self.posted) = (next, self.posted.wrapping_add(1));
        Ok(index)
    }
}

impl<P: Platform> SharedReceiveQueue<P> {
    /// Makes a queue for at least `requests` requests of up to `buffers` buffers each.
    pub fn create(pd: &Pd<P>, requests: u32, buffers: u32) -> Result<Self> {
        let device = pd.object().device();
        let limits = crate::DeviceLimits::of(device.caps());
        Error::check_range("the size of a shared receive queue", requests, 1, limits.max_srq_wr)?;
        Error::check_range("the buffers of a receive request", buffers, 1, limits.max_sge)?;
        let log_limit = MLX5_CAP_GEN!(device, log_max_srq_sz);
        let shape = ReceiveShape::new(
            device.caps(),
            requests.wrapping_add(1),
            buffers.wrapping_add(1),
            log_limit,
        )?;
        let last = shape.entries().wrapping_sub(1) as u16;

        let entries = Boxed::from_fn(shape.entries() as usize, device.allocator(), |_| {
            Entry::Free { next: 0 }
        })?;
        let mut list = List {
            ring: Ring::allocate(device.bus(), shape.bytes())?,
            shape,
            entries,
            head: 0,
            tail: last,
            posted: 0,
        };
        for entry in 0..=last {
            list.link(entry, entry.wrapping_add(1) & last);
        }
        let room = list.entries.len().saturating_mul(list.widest());
        let (held, finished) =
            (Boxed::filled(room, device.allocator())?, Fifo::new(room, device.allocator())?);
        let [record, _] = RecordWord::pair(device.bus())?;

        let fill = |request: &mut create_rmp_in| {
            request.ctx_mut().set_state(READY)?;
            let ring = request.ctx_mut().wq_mut();
            ring.set_pd(pd.number())?;
            ring.set_dbr_addr(record.buffer().bus_address());
            ring.set_log_wq_sz(shape.log_entries())?;
            Ok(ring.set_log_wq_stride(shape.log_stride())?)
        };
        let pages = RingPages::new(list.ring.buffer(), Some(record.buffer()));
        // SAFETY: the context describes this ring, which gets only `Buffer`s and unsafe posts.
        let object = unsafe { Object::create_queue(device, pages, fill) }?;
        Ok(Self { object, list, record, held, finished, owned: 0 })
    }

    /// The most requests that can be outstanding.
    pub fn capacity(&self) -> u32 {
        self.list.shape.entries().wrapping_sub(1)
    }

    /// Starts a run of requests, of which the card learns when the batch is dropped.
    #[inline(always)]
    pub fn batch(&mut self) -> SharedReceives<'_, P> {
        SharedReceives(self)
    }

    /// Ends the request that a receive completion of one of its QPs names, and returns its id.
    /// That holds also for the completions that a destroyed QP has left in its CQ.
    #[inline]
    pub fn complete(&mut self, completion: &Completion<'_>) -> Option<u64> {
        if completion.is_send() || !completion.queue().shares_receives() {
            return None;
        }
        self.finish(completion.descriptor().wqe_counter())
    }

    /// As [`Qp::flush`](crate::Qp::flush), in no particular order.
    #[cold]
    pub fn flush(&mut self, each: impl FnMut(u64)) {
        if self.object.device().is_stopped() {
            (0..=self.capacity() as u16).filter_map(|index| self.finish(index)).for_each(each);
        }
    }

    #[inline]
    fn finish(&mut self, index: u16) -> Option<u64> {
        let Entry::Posted { id } = *self.list.entries.get(usize::from(index))? else { return None };
        self.list.link(index, index);
        self.list.link(self.list.tail, index);
        self.list.tail = index;
        let first = usize::from(index).wrapping_mul(self.list.widest());
        for buffer in
            self.held.iter_mut().skip(first).take(self.list.widest()).map_while(Option::take)
        {
            let _ = self.finished.push(buffer);
        }
        Some(id)
    }

    /// Gives back the next buffer of the requests that have ended, in the order that they did.
    #[inline]
    pub fn take_buffer(&mut self) -> Option<Buffer<P>> {
        let buffer = self.finished.pop()?;
        self.owned = self.owned.wrapping_sub(1);
        Some(buffer)
    }

    /// Asks for one [`SrqEvent::LimitReached`] when fewer than `limit` requests are left.
    pub fn arm(&self, limit: u16) -> Result<()> {
        let device = self.object.device();
        let mut request = Boxed::<modify_rmp_in, _>::zeroed(device.allocator())?;
        request.set_own_opcode();
        request.set_rmpn(self.object.number())?;
        request.set_rmp_state(READY)?;
        request.bitmask_mut().set_lwm(true);
        request.ctx_mut().set_state(READY)?;
        request.ctx_mut().wq_mut().set_lwm(Error::check_range(
            "the limit",
            limit,
            0,
            self.capacity(),
        )?);
        // SAFETY: the selected field holds no address.
        unsafe { device.call_unchecked(request.as_bytes(), mbox_out::new().as_mut_bytes()) }
    }

    /// What `event` says about this queue, if anything.
    pub fn event(&self, event: &Event) -> Option<SrqEvent> {
        match *event {
            Event::Queue { what, kind: QueueKind::SharedReceive, number }
                if number == self.object.number() =>
            {
                Some(if what == EventType::SRQ_LIMIT {
                    SrqEvent::LimitReached
                } else {
                    SrqEvent::Failed
                })
            }
            Event::Failed => Some(SrqEvent::Failed),
            _ => None,
        }
    }

    /// Ends a queue that no QP uses, and drops its buffers.
    pub fn destroy(self) -> Result<()> {
        self.object.destroy()
    }

    pub(crate) fn object(&self) -> &Object<P> {
        &self.object
    }
}

/// Requests that are being posted to a shared receive queue, as [`Receives`](crate::Receives) are.
pub struct SharedReceives<'a, P: Platform>(&'a mut SharedReceiveQueue<P>);

impl<P: Platform> SharedReceives<'_, P> {
    /// Posts `buffers` for one message. The queue keeps them until
    /// [`take_buffer`](SharedReceiveQueue::take_buffer).
    #[inline]
    pub fn post<L: BufferList<P>>(&mut self, id: u64, buffers: L) -> Result<(), Rejected<L>> {
        let queue = &mut *self.0;
        let list = buffers.as_ref();
        let has_room = list.len() <= queue.held.len().saturating_sub(queue.owned);
        match if has_room { queue.list.post(id, list) } else { Err(PostError::Full) } {
            Ok(index) => {
                let first = usize::from(index).wrapping_mul(queue.list.widest());
                for (place, buffer) in
                    queue.held.iter_mut().skip(first).take(queue.list.widest()).zip(buffers)
                {
                    *place = Some(buffer);
                    queue.owned = queue.owned.wrapping_add(1);
                }
                Ok(())
            }
            Err(error) => Err(Rejected { error, buffers }),
        }
    }

    /// Posts memory that the caller manages.
    ///
    /// # Safety
    ///
    /// The card may write `list` until the request has completed or the queue was destroyed, and
    /// the queue is shown only the completions of its own QPs.
    #[inline(always)]
    pub unsafe fn post_raw(&mut self, id: u64, list: &[Sge]) -> Result<(), PostError> {
        self.0.list.post(id, list).map(drop)
    }
}

impl<P: Platform> Drop for SharedReceives<'_, P> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.object.device().platform().write_barrier();
        self.0.record.publish(self.0.list.posted.into());
    }
}
