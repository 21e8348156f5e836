//! The second seam: how a host gives the driver one PCI function.

#![allow(unsafe_code)]

use core::ptr::NonNull;
use core::sync::atomic::AtomicU32;
use core::time::Duration;

use crate::barrier;
use crate::host::Host;
use crate::trace::Dump;

/// The card's page size, whatever the host's.
pub const PAGE_SIZE: usize = 4096;

/// Coherent memory from [`Platform::dma_alloc`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DmaRegion {
    /// Where the CPU reaches it.
    pub cpu: NonNull<u8>,
    /// Where the card reaches it.
    pub bus: u64,
    /// Its length, as requested.
    pub len: usize,
}

// SAFETY: a region only describes memory; every access through it is an unsafe operation.
unsafe impl Send for DmaRegion {}
// SAFETY: as for `Send`.
unsafe impl Sync for DmaRegion {}

/// Which way the bytes of a mapped buffer travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The card only reads.
    ToCard,
    /// The card only writes.
    FromCard,
    /// The card reads and writes.
    Both,
}

/// Who uses a mapped buffer next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The host.
    Cpu,
    /// The card.
    Card,
}

/// One PCI function with memory space and bus mastering on, and the host around it.
///
/// Only [`dma_alloc`](Self::dma_alloc), [`wait`](Self::wait) and [`reset`](Self::reset) may sleep.
///
/// # Safety
///
/// Each method must do what its documentation says, since the driver reads and writes through the
/// pointers that it is given and lends the bus addresses to the card. Nothing else may drive the
/// function while a [`Device`](crate::Device) has it open.
pub unsafe trait Platform: Host + Send + Sync {
    /// The length of BAR 0, all of which is mapped. It never changes.
    fn bar_len(&self) -> usize;

    /// Reads a big-endian register, as Linux's `ioread32be` does.
    ///
    /// # Safety
    ///
    /// The four bytes at `offset` are aligned and within the BAR.
    unsafe fn read32(&self, offset: usize) -> u32;

    /// Writes a big-endian register, as Linux's `iowrite32be` does: the card sees the write after
    /// every earlier store to DMA memory, and without waiting in a write-combining buffer.
    ///
    /// # Safety
    ///
    /// As for [`read32`](Self::read32), and any DMA that the write starts stays in lent memory.
    unsafe fn write32(&self, offset: usize, value: u32);

    /// [`write32`](Self::write32) for eight bytes. A host that has to split the write sends the
    /// half at `offset` first, and lets no other write to this BAR come between the halves.
    ///
    /// # Safety
    ///
    /// As for [`write32`](Self::write32), with eight aligned bytes.
    unsafe fn write64(&self, offset: usize, value: u64);

    /// Allocates `len` bytes, a multiple of [`PAGE_SIZE`] above zero, that are zeroed, coherent,
    /// contiguous on the bus, and aligned to [`PAGE_SIZE`] for both CPU and card. May sleep.
    fn dma_alloc(&self, len: usize) -> Option<DmaRegion>;

    /// Frees a region. A host whose own release may sleep defers it, because `Drop` calls this.
    ///
    /// # Safety
    ///
    /// The region came from [`dma_alloc`](Self::dma_alloc), and neither side uses it again.
    unsafe fn dma_free(&self, region: DmaRegion);

    /// Gives the card a contiguous bus address for a buffer that the host owns.
    ///
    /// # Safety
    ///
    /// The host can map the buffer for DMA, and it stays valid until it is unmapped.
    unsafe fn dma_map(&self, buffer: NonNull<[u8]>, direction: Direction) -> Option<u64>;

    /// Ends a mapping, and makes what the card wrote visible.
    ///
    /// # Safety
    ///
    /// The arguments are those of one live mapping, which the card no longer uses.
    unsafe fn dma_unmap(&self, bus: u64, len: usize, direction: Direction);

    /// Hands part of a mapping to `next`. Coherent hosts without bounce buffers do nothing.
    ///
    /// # Safety
    ///
    /// The range is within a live mapping of this direction, and the other side has left it.
    unsafe fn dma_sync(&self, bus: u64, len: usize, direction: Direction, next: Owner);

    /// The card sees earlier stores to DMA memory before later ones: Linux's `dma_wmb`.
    #[inline(always)]
    fn write_barrier(&self) {
        barrier::write();
    }

    /// Earlier loads from DMA memory finish before later loads and stores: Linux's `dma_rmb`.
    #[inline(always)]
    fn read_barrier(&self) {
        barrier::read();
    }

    /// Earlier loads from DMA memory finish before later stores hand it back to the card. A host
    /// whose [`read_barrier`](Self::read_barrier) costs more than that takes can say so here.
    #[inline(always)]
    fn release_barrier(&self) {
        self.read_barrier();
    }

    /// The time since any fixed moment. It never goes back.
    fn now(&self) -> Duration;

    /// Pauses for up to `timeout`, unless `word` differs from `seen` or [`wake`](Self::wake) is
    /// called on it, as a futex does. Returning early is always allowed, so a host that cannot
    /// sleep just returns.
    fn wait(&self, word: &AtomicU32, seen: u32, timeout: Duration);

    /// Ends every [`wait`](Self::wait) on `word`, which has just changed.
    fn wake(&self, word: &AtomicU32);

    /// Resets the PCI function, and returns whether that worked, so that the card has forgotten
    /// every address. Without it, a card that will not shut down keeps its memory for ever.
    fn reset(&self) -> bool {
        false
    }

    /// The base-2 logarithm of the host's page size. The card spaces its doorbell pages by it.
    fn page_shift(&self) -> u8 {
        12
    }

    /// Sees each command's input and output. [`Traced`](crate::Traced) is the usual way to use it.
    fn trace(&self, _dump: Dump<'_>) {}
}

/// Sleeps for up to `time`, on a word that nothing wakes.
#[inline(always)]
pub fn pause(platform: &impl Platform, time: Duration) {
    platform.wait(&AtomicU32::new(0), 0, time);
}
