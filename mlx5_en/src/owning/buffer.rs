//! Frame buffers in coherent memory.

#![allow(unsafe_code)]

use core::ops::{Deref, DerefMut};
use core::{fmt, mem, slice};

use mlx5_core::dma::{DmaBuffer, LINE, Lease};
use mlx5_core::heap::{Boxed, Fifo};
use mlx5_core::host::HostBox;
use mlx5_core::{Bus, Device, Error, Host, Platform, Result};

use crate::SendError;

/// The bytes of one frame, which the card does not have.
///
/// It can go from any queue of a card to any other. One that is dropped is lost to its queue, so
/// recycle it instead.
pub struct Buffer<P: Platform>(HostBox<P, Parts<P>>);

struct Parts<P: Platform> {
    memory: DmaBuffer<P>,
    // INVARIANT: at most the length of `memory`.
    len: usize,
}

impl<P: Platform> Buffer<P> {
    /// The most bytes that it holds.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.memory.len()
    }

    /// Changes its length, or fails above its capacity. New bytes hold what an earlier frame left.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        if len > self.capacity() {
            return Err(Error::Invalid("the length exceeds the buffer's capacity"));
        }
        self.0.len = len;
        Ok(())
    }

    /// The first `len` bytes, whatever its own length is.
    #[inline(always)]
    pub(super) fn first(&mut self, len: usize) -> Option<&mut [u8]> {
        // SAFETY: as for `deref`, and the borrow is exclusive.
        unsafe { self.0.memory.as_ptr().as_mut() }.get_mut(..len)
    }

    #[inline]
    pub(super) fn address(&self) -> u64 {
        self.0.memory.bus_address()
    }

    #[inline]
    pub(super) fn is_on(&self, bus: &Bus<P>) -> bool {
        self.0.memory.is_on(bus)
    }

    /// Lets go of a buffer that the card may still reach, through a queue that holds `pool`.
    pub(super) fn abandon(self, pool: &Lease<P>) {
        if !pool.covers(&self.0.memory) {
            mem::forget(self);
        }
    }
}

impl<P: Platform> Deref for Buffer<P> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are within the buffer's own range and began as zeros, and no request
        // names a buffer that can be borrowed.
        unsafe { slice::from_raw_parts(self.0.memory.as_ptr().cast().as_ptr(), self.0.len) }
    }
}

impl<P: Platform> DerefMut for Buffer<P> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.first(self.0.len).unwrap_or_default()
    }
}

impl<P: Platform> fmt::Debug for Buffer<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} bytes)", self.len(), self.capacity())
    }
}

/// Buffers in order.
pub type Buffers<P> = Fifo<Buffer<P>, <P as Host>::Allocator>;

/// Buffers that wait for a frame, and the allocation that they were cut from.
pub struct Pool<P: Platform> {
    pub free: Buffers<P>,
    /// What is left of the allocation, which is nothing but the right to lease it.
    pub allocation: DmaBuffer<P>,
}

impl<P: Platform> Pool<P> {
    /// Makes `count` buffers of at least `bytes`, with room for as many again from other queues.
    #[inline(never)]
    pub fn new(device: &Device<P>, count: u32, bytes: u32) -> Result<Self> {
        let count = Error::check_range("the count of buffers", count, 1, 1 << 20)? as usize;
        let stride = (bytes as usize).checked_next_multiple_of(LINE).ok_or(Error::OutOfMemory)?;
        let total = stride.checked_mul(count).ok_or(Error::OutOfMemory)?;
        let mut allocation = DmaBuffer::new(device.bus(), total)?;
        let mut free = Fifo::new(count << 1, device.allocator())?;
        for _ in 0..count {
            let parts = Parts { memory: allocation.split_front(stride)?, len: 0 };
            let buffer = Buffer(Boxed::new(parts, device.allocator())?);
            free.push(buffer).or(Err(Error::Full("pool of buffers")))?;
        }
        Ok(Self { free, allocation })
    }

    /// Refuses a device that cannot reach the buffers.
    pub fn check_reachable(&self, device: &Device<P>) -> Result<()> {
        let foreign = Error::Invalid("the queue's buffers belong to another card");
        self.allocation.is_on(device.bus()).then_some(()).ok_or(foreign)
    }

    /// Takes a buffer, and gives it this length.
    #[inline(always)]
    pub fn take(&mut self, len: usize) -> Result<Buffer<P>, SendError> {
        let Some(mut buffer) = self.free.pop_if(|buffer| len <= buffer.capacity()) else {
            return Err(if self.free.is_empty() { SendError::Full } else { self.skip() });
        };
        buffer.0.len = len;
        Ok(buffer)
    }

    /// Passes over a buffer that is too small. Those from other queues may be larger.
    #[cold]
    pub fn skip(&mut self) -> SendError {
        self.free.pop().into_iter().for_each(|buffer| self.put(buffer));
        SendError::TooLong
    }

    /// [`put`](Self::put) for the `count` oldest of `buffers`.
    #[inline]
    pub fn put_from(&mut self, buffers: &mut Buffers<P>, count: usize) {
        for _ in buffers.move_to(&mut self.free, count)..count {
            buffers.pop().into_iter().for_each(discard);
        }
    }

    /// Adds a buffer of this card. A pool that is full has more than enough, and drops it.
    #[inline(always)]
    pub fn put(&mut self, buffer: Buffer<P>) {
        if let Err(spare) = self.free.push(buffer) {
            discard(spare);
        }
    }
}

#[cold]
#[inline(never)]
fn discard<P: Platform>(_: Buffer<P>) {}
