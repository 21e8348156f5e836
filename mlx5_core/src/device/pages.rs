//! The host memory that firmware keeps its own state in.

#![allow(unsafe_code)]

use core::mem;
use core::time::Duration;

use mlx5_ifc::{Command, Layout, manage_pages_in, manage_pages_out};
use zerocopy::IntoBytes;
use zerocopy::big_endian::U64;

use crate::bus::Bus;
use crate::dma::DmaBuffer;
use crate::heap::{Boxed, Map};
use crate::platform::{PAGE_SIZE, pause};
use crate::{Backend, Commands, Error, PageRequest, Platform, Result};

const CANNOT_GIVE: u16 = 0;
const GIVE: u16 = 1;
const TAKE: u16 = 2;

/// The pages of one MANAGE_PAGES command.
const BATCH: usize = 2048;
/// The pages of one allocation, if the host has that much in one piece.
const CHUNK_PAGES: usize = u64::BITS as usize;
/// How long firmware may go without returning a page, as in Linux.
const RECLAIM_PATIENCE: Duration = Duration::from_secs(5);
/// Enough for 32 GiB, and an end to firmware that returns pages for ever.
const MOST_FOREIGN_BATCHES: usize = 4096;

struct Chunk<P: Platform> {
    memory: DmaBuffer<P>,
    /// One bit for each page that firmware has.
    lent: u64,
}

/// The record of every page that firmware has or may have.
pub struct Pages<P: Platform> {
    bus: Bus<P>,
    /// By bus address.
    chunks: Map<Chunk<P>, P::Allocator>,
    /// The address of its chunk for each lent page.
    lent: Map<u64, P::Allocator>,
    /// The pages of `chunks` that are not lent.
    gaps: usize,
    limit: usize,
    function: u16,
}

impl<P: Platform> Pages<P> {
    pub fn new(bus: &Bus<P>, limit: usize) -> Self {
        let (chunks, lent) = (Map::new(bus.allocator()), Map::new(bus.allocator()));
        Self { bus: bus.clone(), chunks, lent, gaps: 0, limit, function: 0 }
    }

    pub fn lent(&self) -> usize {
        self.lent.len()
    }

    /// Gives or takes what firmware asks for. If the host has too little, firmware is told so.
    pub fn answer(&mut self, backend: &dyn Backend, request: PageRequest) -> Result<()> {
        self.function = request.function;
        let count = request.pages.unsigned_abs() as usize;
        if request.pages < 0 {
            return self.take(backend, count).map(drop);
        }
        let given = self.give(backend, count);
        if given == Err(Error::OutOfMemory) {
            let mut refusal = manage_pages_in::new();
            self.address(&mut refusal, CANNOT_GIVE, 0);
            // SAFETY: this form of the command carries no address.
            unsafe {
                backend.call_unchecked(refusal.as_bytes(), manage_pages_out::new().as_mut_bytes())
            }?;
        }
        given
    }

    /// Takes every page back, waiting as long as firmware keeps returning some.
    pub fn take_all(&mut self, backend: &dyn Backend) -> Result<()> {
        let mut deadline = self.bus.deadline(RECLAIM_PATIENCE);
        while self.lent() > 0 {
            if self.take(backend, self.lent())? > 0 {
                deadline = self.bus.deadline(RECLAIM_PATIENCE);
            } else if self.bus.platform().now() >= deadline {
                return Err(Error::Stalled("returning its pages"));
            } else {
                pause(self.bus.platform(), Duration::from_millis(20));
            }
        }
        Ok(())
    }

    /// Makes firmware let go of the pages that an earlier driver lent it. They are not ours to free.
    pub fn evict(&mut self, backend: &dyn Backend) -> Result<()> {
        for _ in 0..MOST_FOREIGN_BATCHES {
            let output = self.ask_for(backend, BATCH)?;
            let pages = returned_pages(&output)?;
            if pages.is_empty() {
                return Ok(());
            }
            pages.iter().for_each(|page| _ = self.release(page.get()));
        }
        Err(Error::Stalled("returning an earlier driver's pages"))
    }

    /// Frees every page without asking. The card must have been stopped.
    pub fn free_all(&mut self) {
        self.chunks = Map::new(self.bus.allocator());
        self.lent = Map::new(self.bus.allocator());
        self.gaps = 0;
    }

    fn give(&mut self, backend: &dyn Backend, mut count: usize) -> Result<()> {
        if count > self.limit.saturating_sub(self.lent()) {
            return Err(Error::OutOfMemory);
        }
        self.lent.reserve(count)?;
        while count > 0 {
            let batch = count.min(BATCH);
            let mut input = self.mailbox(batch)?;
            self.address(manage_pages_in::view_mut(&mut input)?, GIVE, batch);
            let given = self.lend(manage_pages_in::pas_mut(&mut input)?).and_then(|()| {
                // SAFETY: the pages are recorded as lent, and nothing else refers to them.
                unsafe { backend.call_unchecked(&input, manage_pages_out::new().as_mut_bytes()) }
            });
            if given.is_err_and(|error| !error.outcome_is_unknown()) {
                for page in manage_pages_in::pas(&input)? {
                    self.release(page.get());
                }
            }
            given?;
            count = count.saturating_sub(batch);
        }
        Ok(())
    }

    /// Asks for up to `count` pages, and returns how many came back.
    fn take(&mut self, backend: &dyn Backend, count: usize) -> Result<usize> {
        let mut taken: usize = 0;
        loop {
            let batch = count.saturating_sub(taken).min(self.lent()).min(BATCH);
            if batch == 0 {
                return Ok(taken);
            }
            let output = self.ask_for(backend, batch)?;
            let pages = returned_pages(&output)?;
            // The pages after a stray one are back too, and firmware will not return them again.
            let strays = pages.iter().filter(|page| !self.release(page.get()));
            if let Some(stray) = strays.reduce(|first, _| first) {
                return Err(Error::Unusable {
                    what: "returned page, which it never had",
                    value: stray.get(),
                });
            }
            taken = taken.saturating_add(pages.len());
            if pages.len() < batch {
                return Ok(taken);
            }
        }
    }

    fn ask_for(&self, backend: &dyn Backend, count: usize) -> Result<Boxed<[u8], P::Allocator>> {
        let (mut request, mut output) = (manage_pages_in::new(), self.mailbox(count)?);
        self.address(&mut request, TAKE, count);
        // SAFETY: this form of the command only shrinks what the card reaches.
        unsafe { backend.call_unchecked(request.as_bytes(), &mut output) }.map(|()| output)
    }

    fn mailbox(&self, pages: usize) -> Result<Boxed<[u8], P::Allocator>> {
        let len = pages.saturating_mul(size_of::<U64>()).saturating_add(manage_pages_in::BYTES);
        Boxed::filled(len, self.bus.allocator())
    }

    fn address(&self, request: &mut manage_pages_in, op_mod: u16, pages: usize) {
        request.set_own_opcode();
        request.set_op_mod(op_mod);
        request.set_function_id(self.function);
        request.set_input_num_entries(pages as u32);
    }

    /// Fills `list` with pages and records them as lent. Gaps in old chunks are used first.
    fn lend(&mut self, list: &mut [U64]) -> Result<()> {
        let mut list = list.iter_mut();
        let reused = self.gaps.min(list.len());
        let (mut gaps, mut chunks) = (list.by_ref().take(reused), self.chunks.iter_mut());
        while gaps.len() > 0 {
            let Some((_, chunk)) = chunks.next() else { break };
            chunk.lend(&mut gaps, &mut self.lent)?;
        }
        drop(chunks);
        self.gaps = self.gaps.saturating_sub(reused);

        let mut pages = CHUNK_PAGES;
        // Firmware cannot take bus address 0, so a page there is held until the others are found.
        let mut _at_zero = None;
        while list.len() > 0 {
            pages = pages.min(list.len());
            self.chunks.reserve(1)?;
            match DmaBuffer::new(&self.bus, pages.saturating_mul(PAGE_SIZE)) {
                Ok(memory) if memory.bus_address() == 0 && _at_zero.is_none() => {
                    _at_zero = Some(memory)
                }
                Ok(memory) => {
                    let mut chunk = Chunk { memory, lent: 0 };
                    chunk.lend(&mut list, &mut self.lent)?;
                    self.chunks.insert(chunk.memory.bus_address(), chunk)?;
                }
                Err(_) if pages > 1 => pages /= 2,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Takes a page off the record, if it is on it, and frees its chunk with its last page.
    fn release(&mut self, page: u64) -> bool {
        let Some(start) = self.lent.remove(page) else { return false };
        if let Some(chunk) = self.chunks.get_mut(start) {
            chunk.lent &=
                !1u64.wrapping_shl((page.wrapping_sub(start) as usize / PAGE_SIZE) as u32);
            self.gaps = self.gaps.saturating_add(1);
            if chunk.lent == 0 {
                self.gaps = self.gaps.saturating_sub(chunk.memory.len() / PAGE_SIZE);
                self.chunks.remove(start);
            }
        }
        true
    }
}

fn returned_pages(output: &[u8]) -> Result<&[U64]> {
    let count = manage_pages_out::view(output)?.output_num_entries();
    let too_many = Error::Unusable { what: "count of returned pages", value: count.into() };
    manage_pages_out::pas(output)?.get(..count as usize).ok_or(too_many)
}

impl<P: Platform> Chunk<P> {
    fn lend<'a>(
        &mut self,
        list: &mut impl Iterator<Item = &'a mut U64>,
        record: &mut Map<u64, P::Allocator>,
    ) -> Result<()> {
        let start = self.memory.bus_address();
        while (self.lent.trailing_ones() as usize) < self.memory.len() / PAGE_SIZE {
            let Some(entry) = list.next() else { break };
            let index = self.lent.trailing_ones();
            let page = start.wrapping_add(u64::from(index).wrapping_mul(PAGE_SIZE as u64));
            record.insert(page, start)?;
            self.lent |= 1u64.wrapping_shl(index);
            entry.set(page);
        }
        Ok(())
    }
}

impl<P: Platform> Drop for Pages<P> {
    /// Whatever is still on the record is still in firmware's use.
    fn drop(&mut self) {
        self.chunks.iter_mut().for_each(|(_, chunk)| mem::forget(chunk.memory.lease()));
    }
}
