//! A receive queue that owns its buffers.

#![allow(unsafe_code)]

use core::time::Duration;

use mlx5_core::heap::Boxed;
use mlx5_core::host::HostBox;
use mlx5_core::{Platform, Result};

use super::Buffer;
use super::buffer::Pool;
use crate::raw::{RawReceiver, check_buffer_bytes};
use crate::{Ethernet, Health, Interrupt, QueueId, ReceiveConfig, ReceiveStats, Received};

/// A receive queue that keeps itself full. Only [`restore`](Self::restore) and
/// [`destroy`](Self::destroy) may sleep.
pub struct Receiver<P: Platform> {
    raw: HostBox<P, RawReceiver<P, Buffer<P>>>,
    pool: Pool<P>,
}

/// A buffer that the host is looking at. It goes to the pool unless it stays in the ring, so that a
/// host that unwinds does not lose it.
struct Loan<'a, P: Platform> {
    place: &'a mut Option<Buffer<P>>,
    pool: &'a mut Pool<P>,
    stays: bool,
}

impl<P: Platform> Drop for Loan<'_, P> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(spare) = self.place.take_if(|_| !self.stays) {
            self.pool.put(spare);
        }
    }
}

impl<P: Platform> Ethernet<P> {
    /// Makes a receive queue with its buffers, all in one DMA allocation. It gets an even share of
    /// the flows.
    pub fn receiver(&self, config: &ReceiveConfig<'_, P>) -> Result<Receiver<P>> {
        let bytes = config.buffer_bytes.unwrap_or(self.longest_frame());
        let bytes = check_buffer_bytes(bytes, self.longest_frame())?;
        let pool = Pool::new(self.device(), config.entries, bytes)?;
        let raw = Receiver::create_queue(self, config, bytes, &pool);
        let mut receiver = Receiver { raw: raw.inspect_err(|_| _ = self.maintain())?, pool };
        self.forget_chosen_table();
        receiver.refill();
        Ok(receiver)
    }
}

impl<P: Platform> Receiver<P> {
    #[inline(never)]
    fn create_queue(
        interface: &Ethernet<P>,
        config: &ReceiveConfig<'_, P>,
        bytes: u32,
        pool: &Pool<P>,
    ) -> Result<HostBox<P, RawReceiver<P, Buffer<P>>>> {
        let raw = RawReceiver::create(interface, config, bytes, Some(&pool.allocation))?;
        Boxed::new(raw, interface.device().allocator())
    }

    /// Lends up to `most` frames to `each`, oldest first, and returns their count. Their buffers
    /// then go back to the card together. It also takes a failed queue a step towards working.
    #[inline]
    pub fn receive(&mut self, most: u32, mut each: impl FnMut(&mut [u8], Received)) -> u32 {
        self.poll(
            most,
            #[inline(always)]
            |place, received| {
                each(place.as_mut()?.first(received.bytes())?, received);
                Some(())
            },
        )
    }

    /// [`receive`](Self::receive) that hands the buffers over, to keep or to send. The queue has
    /// one fewer for each until it is given another through [`recycle`](Self::recycle).
    #[inline]
    pub fn take(&mut self, most: u32, mut each: impl FnMut(Buffer<P>, Received)) -> u32 {
        self.poll(
            most,
            #[inline(always)]
            |place, received| {
                each(place.take_if(|buffer| buffer.set_len(received.bytes()).is_ok())?, received);
                Some(())
            },
        )
    }

    /// `each` may take the buffer from its place, and says whether it has passed the frame on.
    #[inline(always)]
    fn poll(
        &mut self,
        most: u32,
        mut each: impl FnMut(&mut Option<Buffer<P>>, Received) -> Option<()>,
    ) -> u32 {
        let mut frames = 0u32;
        let pool = &mut self.pool;
        // SAFETY: a buffer stays only when it may, and our callers put no other in its place.
        unsafe {
            self.raw.receive_or_keep(
                most,
                #[inline(always)]
                |place, outcome, may_stay| {
                    let mut loan = Loan { place, pool, stays: false };
                    if outcome.is_ok_and(|received| each(loan.place, received).is_some()) {
                        frames = frames.wrapping_add(1);
                    }
                    loan.stays = may_stay;
                    drop(loan);
                    place.is_some()
                },
            )
        };
        self.refill();
        frames
    }

    /// Takes an empty buffer, which the card gets when the queue is next polled or armed. It comes
    /// back if it is too small, another card's, or more than the queue has room for.
    #[inline]
    pub fn recycle(&mut self, buffer: Buffer<P>) -> Result<(), Buffer<P>> {
        if buffer.capacity() < self.raw.buffer_bytes() as usize || !buffer.is_on(self.raw.bus()) {
            return Err(buffer);
        }
        self.pool.free.push(buffer)
    }

    #[inline(always)]
    fn refill(&mut self) {
        let count = (self.raw.room() as usize).min(self.pool.free.len());
        if count == 0 {
            return;
        }
        self.raw.refill(|refill| {
            for buffer in (0..count).map_while(|_| self.pool.free.pop()) {
                // SAFETY: the pool has only buffers of this card that are large enough, and the
                // queue keeps each until the card is done with it. There is room, so none is lost.
                core::mem::forget(unsafe { refill.push(buffer.address(), buffer) });
            }
        });
    }

    /// As [`RawReceiver::arm`].
    #[must_use]
    pub fn arm(&mut self) -> Option<Duration> {
        self.refill();
        self.raw.arm()
    }

    /// Its name in calls to its [`Ethernet`].
    pub fn id(&self) -> QueueId {
        self.raw.id()
    }

    /// Whether it carries frames.
    pub fn health(&self) -> Health {
        self.raw.health()
    }

    /// What it has done.
    pub fn stats(&self) -> ReceiveStats {
        self.raw.stats()
    }

    /// As [`RawReceiver::restore`]. It keeps its buffers. May sleep.
    pub fn restore(
        &mut self,
        interface: &Ethernet<P>,
        interrupt: Option<&Interrupt<P>>,
    ) -> Result<()> {
        self.pool.check_reachable(interface.device())?;
        self.raw.end(&mut |buffer| drop(self.pool.free.push(buffer)))?;
        self.raw.remake(interface, interrupt, Some(&self.pool.allocation))?;
        self.refill();
        Ok(())
    }

    /// Ends the queue. If that fails, its memory stays allocated for as long as the card may write
    /// it. May sleep.
    pub fn destroy(mut self) -> Result<()> {
        self.raw.end(&mut drop)
    }
}

impl<P: Platform> Drop for Receiver<P> {
    /// [`Ethernet::maintain`] ends the queue, and until then the frames of its flows are lost.
    fn drop(&mut self) {
        let pool = self.pool.allocation.lease();
        self.raw.abandon(&mut |buffer| buffer.abandon(&pool));
    }
}
