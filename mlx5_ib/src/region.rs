//! Registered memory that safe code can post.

use mlx5_core::dma::{DmaBuffer, Lease};
use mlx5_core::heap::{Boxed, Shared};
use mlx5_core::host::HostBox;
use mlx5_core::queue::{ListEntry, Sge};
use mlx5_core::{Access, Error, Mkey, Pd, Platform, Result};
use mlx5_ifc::ring::DataSegment;

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The address under the key.
    pub address: u64,
    /// The peer's key.
    pub rkey: u32,
}

/// Memory that was allocated for the card and registered with it. Its bytes are reached through
/// its [`Buffer`]s, each of which keeps it registered.
pub struct MemoryRegion<P: Platform> {
    key: Shared<Mkey<P>, P::Allocator>,
    lease: Lease<P>,
}

impl<P: Platform> MemoryRegion<P> {
    /// Allocates and registers `len` zeroed bytes, below 2 GiB, and returns them as one buffer.
    /// May sleep.
    ///
    /// For memory that the host already has, see [`Mkey::for_pages`].
    pub fn allocate(pd: &Pd<P>, len: usize, access: Access) -> Result<(Self, Buffer<P>)> {
        let device = pd.object().device();
        Error::check_range("the length of a region", len as u64, 1, i32::MAX as u32)?;
        let memory = DmaBuffer::new(device.bus(), len)?;
        let key = Shared::new(Mkey::for_buffer(pd, &memory, access)?, device.allocator())?;
        let region = Self { key: key.clone(), lease: memory.lease() };
        Ok((region, Buffer::new(memory, key)?))
    }

    /// The key, for local requests and for peers. The region's first byte has address 0.
    pub fn key(&self) -> u32 {
        self.key.key()
    }

    /// Deregisters and frees the region. While one of its buffers exists, posted or not, that is
    /// an error, and the region lasts until the last one is dropped. May sleep.
    pub fn destroy(self) -> Result<()> {
        Shared::try_unwrap(self.key)
            .or(Err(Error::Invalid("a buffer of the region still exists")))?
            .destroy()
    }

    pub(crate) fn lease(&self) -> Lease<P> {
        self.lease.clone()
    }
}

/// A part of a region with one owner. Posting moves it into the queue, which gives it back when
/// the card has finished with it. Only [`split_front`](Self::split_front) may sleep.
///
/// A peer with the key may write it at any time, so its bytes are copied in and out, never lent.
pub struct Buffer<P: Platform>(HostBox<P, Parts<P>>);

/// Behind a pointer, so that posting a buffer and taking it back move one word.
#[repr(C)]
struct Parts<P: Platform> {
    /// Made when the length is set, so that a post only copies it. As the first field it does not
    /// straddle two cache lines.
    segment: DataSegment,
    memory: DmaBuffer<P>,
    key: Shared<Mkey<P>, P::Allocator>,
}

const EMPTY: Error = Error::Invalid("a buffer has at least one byte");

impl<P: Platform> Buffer<P> {
    fn new(memory: DmaBuffer<P>, key: Shared<Mkey<P>, P::Allocator>) -> Result<Self> {
        let segment = Sge::new(0, memory.len() as u32, key.key()).ok_or(EMPTY)?.segment();
        let allocator = key.object().device().allocator();
        Boxed::new(Parts { segment, memory, key }, allocator).map(Self)
    }

    /// The bytes that it has room for.
    pub fn capacity(&self) -> usize {
        self.0.memory.len()
    }

    /// The bytes that a request sends from it or has room for in it. At first, all.
    pub fn posted_len(&self) -> usize {
        self.0.segment.byte_count.get() as usize
    }

    /// Makes requests use only the first `len` bytes.
    #[inline]
    pub fn set_posted_len(&mut self, len: usize) -> Result<()> {
        Error::check_range("the length of a buffer", len as u64, 1, self.capacity() as u32)?;
        let entry =
            Sge::new(self.0.segment.address.get(), len as u32, self.0.key.key()).ok_or(EMPTY)?;
        self.0.segment = entry.segment();
        Ok(())
    }

    /// Splits the first `len` bytes off as a buffer of their own. Both parts are posted whole.
    /// May sleep.
    pub fn split_front(&mut self, len: usize) -> Result<Self> {
        Error::check_range(
            "the length to split off",
            len as u64,
            1,
            self.capacity().saturating_sub(1) as u32,
        )?;
        // Allocated first, so that a failure changes nothing.
        let whole = &mut *self.0;
        let (memory, key) = (whole.memory.split_front(0)?, whole.key.clone());
        let front = Parts { memory, key, ..*whole };
        let mut front = Self(Boxed::new(front, Boxed::allocator(&self.0).clone())?);
        front.0.memory = self.0.memory.split_front(len)?;
        front.set_posted_len(len)?;
        self.0.segment.address = self.0.segment.address.get().wrapping_add(len as u64).into();
        self.set_posted_len(self.capacity())?;
        Ok(front)
    }

    /// Copies bytes out.
    #[inline]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.0.memory.read(offset, bytes)
    }

    /// Copies bytes in.
    #[inline]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.0.memory.write(offset, bytes)
    }

    /// How a peer names the first byte. The key reaches the whole region.
    pub fn remote(&self) -> Remote {
        Remote { address: self.0.segment.address.get(), rkey: self.0.key.key() }
    }

    pub(crate) fn memory(&self) -> &DmaBuffer<P> {
        &self.0.memory
    }
}

impl<P: Platform> ListEntry for Buffer<P> {
    #[inline(always)]
    fn segment(&self) -> DataSegment {
        self.0.segment
    }
}

/// The buffers of one request: an array, a `Vec` or the like.
pub trait BufferList<P: Platform>: AsRef<[Buffer<P>]> + IntoIterator<Item = Buffer<P>> {}

impl<P: Platform, L: AsRef<[Buffer<P>]> + IntoIterator<Item = Buffer<P>>> BufferList<P> for L {}
