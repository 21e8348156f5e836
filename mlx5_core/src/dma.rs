//! Memory that the CPU shares with the card.
//!
//! The card may write it at any time, so it is never borrowed as a slice: bytes are copied in and
//! out. A [`DmaBuffer`] is the CPU's right to a range; a [`Lease`] stands for the card's, and the
//! memory is freed when neither is left.

#![allow(unsafe_code)]

use core::marker::PhantomData;
use core::ptr::{self, NonNull};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::bus::Bus;
use crate::heap::Shared;
use crate::platform::{DmaRegion, PAGE_SIZE, Platform};
use crate::{Error, Result};

struct Allocation<P: Platform> {
    bus: Bus<P>,
    region: DmaRegion,
}

impl<P: Platform> Drop for Allocation<P> {
    fn drop(&mut self) {
        // SAFETY: no buffer is left, and whoever lent the memory kept a lease while the card had it.
        unsafe { self.bus.platform().dma_free(self.region) }
    }
}

/// Keeps the memory of a [`DmaBuffer`] allocated while the card may reach it.
pub struct Lease<P: Platform>(Shared<Allocation<P>, P::Allocator>);

impl<P: Platform> Clone for Lease<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<P: Platform> Lease<P> {
    /// Whether `buffer` is part of the leased memory.
    pub fn covers(&self, buffer: &DmaBuffer<P>) -> bool {
        Shared::same(&self.0, &buffer.lease.0)
    }
}

/// A range of coherent memory. Only [`new`](Self::new) may sleep.
pub struct DmaBuffer<P: Platform> {
    lease: Lease<P>,
    // INVARIANT: within the lease's allocation, and apart from every other buffer's range.
    range: DmaRegion,
}

impl<P: Platform> DmaBuffer<P> {
    /// Allocates `len` zeroed bytes that start on a page.
    pub fn new(bus: &Bus<P>, len: usize) -> Result<Self> {
        let whole_pages =
            len.max(1).checked_next_multiple_of(PAGE_SIZE).ok_or(Error::OutOfMemory)?;
        let region = bus.platform().dma_alloc(whole_pages).ok_or(Error::OutOfMemory)?;
        let lease = Lease(Shared::new(Allocation { bus: bus.clone(), region }, bus.allocator())?);
        Ok(Self { lease, range: DmaRegion { len, ..region } })
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.range.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where the card reaches the first byte.
    #[inline]
    pub fn bus_address(&self) -> u64 {
        self.range.bus
    }

    /// A lease on the whole allocation that this buffer is part of.
    pub fn lease(&self) -> Lease<P> {
        self.lease.clone()
    }

    /// Whether the buffer came from `bus`. Its address means nothing to any other card.
    pub fn is_on(&self, bus: &Bus<P>) -> bool {
        ptr::eq(self.lease.0.bus.platform(), bus.platform())
    }

    /// Splits the first `len` bytes off as a buffer of their own.
    pub fn split_front(&mut self, len: usize) -> Result<Self> {
        let rest = self.len().checked_sub(len).ok_or(OUTSIDE)?;
        let front = Self { lease: self.lease(), range: DmaRegion { len, ..self.range } };
        let bus = self.range.bus.wrapping_add(len as u64);
        self.range = DmaRegion { cpu: self.at(len, rest)?, bus, len: rest };
        Ok(front)
    }

    /// Where the CPU reaches the bytes, for a caller that knows when the card does not.
    #[inline]
    pub fn as_ptr(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.range.cpu, self.range.len)
    }

    /// Copies bytes out.
    #[inline]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let source = self.at(offset, bytes.len())?;
        // SAFETY: the source is within the buffer, which no slice overlaps.
        unsafe { ptr::copy_nonoverlapping(source.as_ptr(), bytes.as_mut_ptr(), bytes.len()) };
        // The caller must check and use this copy, never a second look at the card's memory.
        core::hint::black_box(bytes);
        Ok(())
    }

    /// Copies bytes in.
    #[inline]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let target = self.at(offset, bytes.len())?;
        // SAFETY: the target is within the buffer, which is borrowed exclusively.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), target.as_ptr(), bytes.len()) };
        Ok(())
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> Result<NonNull<u8>> {
        match self.len().checked_sub(offset) {
            // SAFETY: the offset is within the buffer or at its end.
            Some(room) if len <= room => Ok(unsafe { self.range.cpu.add(offset) }),
            _ => Err(OUTSIDE),
        }
    }
}

const OUTSIDE: Error = Error::Invalid("the range is outside the buffer");

/// One of the two counters of a doorbell record, which the card reads to learn a queue's progress.
pub struct RecordWord<P: Platform> {
    // INVARIANT: four aligned bytes.
    buffer: DmaBuffer<P>,
}

impl<P: Platform> RecordWord<P> {
    /// Allocates a record: a work queue's receive and send counters, or a CQ's consumer counter
    /// and arming word. The first one's address is the record's. May sleep.
    pub fn pair(bus: &Bus<P>) -> Result<[Self; 2]> {
        let mut second = DmaBuffer::new(bus, size_of::<[u32; 2]>())?;
        Ok([Self { buffer: second.split_front(size_of::<u32>())? }, Self { buffer: second }])
    }

    /// The memory.
    pub fn buffer(&self) -> &DmaBuffer<P> {
        &self.buffer
    }

    /// Stores a value in one piece.
    #[inline(always)]
    pub fn publish(&mut self, value: u32) {
        // SAFETY: by the invariant this is a valid `u32`, and it is borrowed exclusively.
        unsafe { self.buffer.range.cpu.cast().write_volatile(value.to_be()) }
    }
}

/// The unit of a [`Ring`]: a cache line, and the largest entry that is read or written at once.
pub const LINE: usize = 64;

/// A buffer whose length is a power of two, so that positions wrap and need no check.
pub struct Ring<P: Platform> {
    // INVARIANT: aligned to `LINE`, and a power of two of at least `LINE` bytes.
    buffer: DmaBuffer<P>,
    /// The length less `LINE`.
    line_mask: usize,
}

impl<P: Platform> Ring<P> {
    /// Takes a buffer that is aligned to [`LINE`] and a power of two of at least that length.
    pub fn new(buffer: DmaBuffer<P>) -> Result<Self> {
        let fit = buffer.len().is_power_of_two() && buffer.range.cpu.addr().get() % LINE == 0;
        match buffer.len().checked_sub(LINE) {
            Some(line_mask) if fit => Ok(Self { buffer, line_mask }),
            _ => Err(Error::Invalid("a ring is a power of two of whole cache lines")),
        }
    }

    /// Allocates a ring of `len` zeroed bytes. May sleep.
    pub fn allocate(bus: &Bus<P>, len: usize) -> Result<Self> {
        Self::new(DmaBuffer::new(bus, len)?)
    }

    /// The memory.
    pub fn buffer(&self) -> &DmaBuffer<P> {
        &self.buffer
    }

    /// Access to the ring that the compiler can keep in registers through a loop.
    #[inline(always)]
    pub fn access(&mut self) -> RingAccess<'_> {
        RingAccess { base: self.buffer.range.cpu, line_mask: self.line_mask, ring: PhantomData }
    }
}

/// Loads and stores on a [`Ring`]. A position is in bytes; it wraps, and it is rounded down to
/// the size of the value.
pub struct RingAccess<'a> {
    base: NonNull<u8>,
    line_mask: usize,
    ring: PhantomData<&'a mut [u8]>,
}

/// A value that the CPU loads or stores in one piece.
pub trait Word: FromBytes + IntoBytes + Copy {}
impl Word for u8 {}
impl Word for u16 {}
impl Word for u32 {}
impl Word for u64 {}

impl RingAccess<'_> {
    /// The offset in the ring of the `T` at `position`.
    #[inline(always)]
    pub fn wrap<T>(&self, position: usize) -> usize {
        const { assert!(size_of::<T>().is_power_of_two() && size_of::<T>() <= LINE) };
        position & (self.line_mask | const { LINE - size_of::<T>() })
    }

    #[inline(always)]
    fn at<T>(&self, position: usize) -> NonNull<T> {
        // SAFETY: by the ring's invariant, the mask keeps an aligned `T` within the buffer.
        unsafe { self.base.add(self.wrap::<T>(position)).cast() }
    }

    /// The line that holds `position`, as a ring of its own in which constant offsets are free.
    #[inline(always)]
    pub fn line(&mut self, position: usize) -> RingAccess<'_> {
        let base = self.at::<[u8; LINE]>(position).cast();
        RingAccess { base, line_mask: 0, ring: PhantomData }
    }

    /// Loads, exactly once, a word that the card writes. The bytes keep their order in memory.
    #[inline(always)]
    pub fn load<W: Word>(&self, position: usize) -> W {
        // SAFETY: `at` is valid and aligned, and every bit pattern is a `W`.
        unsafe { self.at(position).read_volatile() }
    }

    /// Stores, in one piece, a word that the card may be watching.
    #[inline(always)]
    pub fn publish<W: Word>(&mut self, position: usize, word: W) {
        // SAFETY: `at` is valid and aligned, and the ring is borrowed exclusively.
        unsafe { self.at(position).write_volatile(word) }
    }

    /// Stores a value that the card will look at only after a barrier.
    #[inline(always)]
    pub fn store<T: IntoBytes + Immutable>(&mut self, position: usize, value: T) {
        // SAFETY: as for `publish`.
        unsafe { self.at(position).write(value) }
    }

    /// [`store`](Self::store) for what `value` makes of each of `items`, one after the other.
    #[inline(always)]
    pub fn store_each<I, T: IntoBytes + Immutable>(
        &mut self,
        position: usize,
        items: &[I],
        value: impl Fn(&I) -> T,
    ) {
        let (mut place, end) = (self.at::<T>(position), self.at::<T>(usize::MAX));
        // SAFETY: both are within the ring, and `end` is the last place.
        if items.len() <= (unsafe { end.offset_from(place) } as usize).wrapping_add(1) {
            for item in items {
                // SAFETY: the places were counted, and the ring is borrowed exclusively.
                unsafe {
                    place.write(value(item));
                    place = place.add(1);
                }
            }
        } else {
            crate::queue::rarely();
            for (index, item) in items.iter().enumerate() {
                self.store(position.wrapping_add(index.wrapping_mul(size_of::<T>())), value(item));
            }
        }
    }

    /// Copies out an entry, word by word, so that what was checked cannot change afterwards.
    #[inline]
    pub fn copy_out<T: FromBytes + IntoBytes>(&self, position: usize) -> T {
        let mut entry = T::new_zeroed();
        let words = entry.as_mut_bytes().chunks_exact_mut(8);
        for (index, word) in words.enumerate() {
            let loaded: u64 = self.load(position.wrapping_add(index << 3));
            word.copy_from_slice(&loaded.to_ne_bytes());
        }
        entry
    }

    /// Copies bytes in, wrapping at the end. Bytes beyond the ring's length are left out.
    #[inline(always)]
    pub fn copy_in(&mut self, position: usize, bytes: &[u8]) {
        let len = self.line_mask.wrapping_add(LINE);
        let room = len.wrapping_sub(position & len.wrapping_sub(1));
        let target = self.at::<u8>(position).as_ptr();
        match bytes.split_at_checked(room) {
            // SAFETY: fewer than `room` bytes end before the ring does.
            None => unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), target, bytes.len()) },
            // SAFETY: `room` bytes reach the ring's end, and the rest are cut to its length.
            Some((head, tail)) => unsafe {
                ptr::copy_nonoverlapping(head.as_ptr(), target, room);
                ptr::copy_nonoverlapping(tail.as_ptr(), self.base.as_ptr(), tail.len().min(len));
            },
        }
    }
}
