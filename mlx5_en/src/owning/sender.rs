//! Send queues that own their buffers.

#![allow(unsafe_code)]

use core::ops::RangeInclusive;
use core::time::Duration;
use core::{iter, mem};

use mlx5_core::heap::{Boxed, Fifo};
use mlx5_core::host::HostBox;
use mlx5_core::{Error, Firmware, Platform, Result};

use super::Buffer;
use super::buffer::{Buffers, Pool};
use crate::raw::{Frame, RawSender, SendConfig};
use crate::{Ethernet, Health, Interrupt, Offloads, Prioritizer, QueueId, SendError, SendStats};

/// How the frames of a [`Sender`] get their priority.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Priority {
    /// Each frame goes to one of eight queues, as [`Prioritizer::priority`] says at that moment. A
    /// priority that is paused then holds up no other.
    #[default]
    PerFrame,
    /// There is one queue, with this priority.
    Fixed(u8),
}

/// What a [`Sender`] is made with.
pub struct SenderConfig<'a, P: Platform> {
    /// The count of buffers, which is the most frames that it has outstanding: up to 16,384.
    pub buffers: u32,
    /// The size of each. `None` fits the present MTU; LSO needs more.
    pub buffer_bytes: Option<u32>,
    /// One queue, or one for each priority.
    pub priority: Priority,
    /// The vector that it raises when it is armed. Without one it is only polled.
    pub interrupt: Option<&'a Interrupt<P>>,
}

impl<P: Platform> Default for SenderConfig<'_, P> {
    fn default() -> Self {
        Self { buffers: 256, buffer_bytes: None, priority: Priority::PerFrame, interrupt: None }
    }
}

type BoxedQueue<P> = HostBox<P, Queue<P>>;

struct Queue<P: Platform> {
    raw: RawSender<P, ()>,
    /// The buffer of each outstanding frame, with room for as many as the ring can have. They move
    /// from and to the pool in runs, which costs less than giving each frame a context.
    sent: Buffers<P>,
}

impl<P: Platform> Queue<P> {
    /// Ends it on the card, and then gives its buffers back.
    fn end(&mut self, pool: &mut Pool<P>) -> Result<()> {
        self.raw.end(&mut drop)?;
        let count = self.sent.len();
        pool.put_from(&mut self.sent, count);
        Ok(())
    }
}

/// Why a run of frames to one queue has ended.
enum RunEnd {
    /// The next frame is for another queue, or its buffer is not beside the last one's.
    More,
    Last,
    SmallBuffer,
    Refused(SendError),
}

/// A pool of buffers with the queues that send them. Only [`restore`](Self::restore) and
/// [`destroy`](Self::destroy) may sleep.
///
/// Frames are [pushed](Self::push) one by one, and leave when they are [flushed](Self::flush).
pub struct Sender<P: Platform> {
    /// By priority, or just one.
    queues: HostBox<P, [Option<BoxedQueue<P>>]>,
    pool: Pool<P>,
    prioritizer: Prioritizer<P>,
    /// A bit for each queue that may have frames outstanding, so that the rest cost nothing.
    busy: u8,
    buffer_bytes: u32,
}

impl<P: Platform> Ethernet<P> {
    /// Makes a sender with its buffers, all in one DMA allocation.
    pub fn sender(&self, config: &SenderConfig<'_, P>) -> Result<Sender<P>> {
        let priorities: RangeInclusive<u8> = match config.priority {
            Priority::PerFrame => 0..=7,
            Priority::Fixed(priority) => priority..=priority,
        };
        let count = Error::check_range("the count of buffers", config.buffers, 1, 1 << 14)?;
        let bytes = config.buffer_bytes.unwrap_or(self.longest_frame());
        let bytes = Error::check_range("the size of a send buffer", bytes, 60, 1 << 20)?;
        let mut sender = Sender {
            queues: Boxed::filled(priorities.len(), self.device().allocator())?,
            pool: Pool::new(self.device(), count, bytes)?,
            prioritizer: self.prioritizer(),
            busy: 0,
            buffer_bytes: bytes,
        };
        // The ring must not fill before the buffers run out. A frame takes up to two blocks, and a
        // segment for LSO, whose TCP header is inlined too, up to four.
        let blocks = count.max(8).saturating_mul(if bytes > self.longest_frame() { 4 } else { 2 });
        for (place, priority) in sender.queues.iter_mut().zip(priorities) {
            let queue =
                SendConfig { blocks: blocks.min(1 << 15), priority, interrupt: config.interrupt };
            *place = Some(create_queue(self, &queue, &sender.pool)?);
        }
        Ok(sender)
    }
}

#[inline(never)]
fn create_queue<P: Platform>(
    interface: &Ethernet<P>,
    config: &SendConfig<'_, P>,
    pool: &Pool<P>,
) -> Result<BoxedQueue<P>> {
    let sent = Fifo::new(config.blocks as usize, interface.device().allocator())?;
    let raw = RawSender::create(interface, config, Some(&pool.allocation))?;
    Boxed::new(Queue { raw, sent }, interface.device().allocator())
}

/// The indices of the bits that are set.
#[inline(always)]
fn indices(mut bits: u8) -> impl Iterator<Item = usize> {
    core::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        lowest
    })
}

impl<P: Platform> Sender<P> {
    /// A buffer of `len` bytes, which hold what an earlier frame left. If none is free, it first
    /// flushes and [reclaims](Self::reclaim).
    #[inline]
    pub fn allocate(&mut self, len: usize) -> Result<Buffer<P>, SendError> {
        if self.pool.free.is_empty() {
            self.make_room();
        }
        self.pool.take(len)
    }

    /// Takes back a buffer that will not be sent. It drops one that it has no use for.
    #[inline]
    pub fn recycle(&mut self, buffer: Buffer<P>) {
        if buffer.is_on(self.prioritizer.common.device.bus()) {
            self.pool.put(buffer);
        }
    }

    /// Posts the frame in `buffer`, or says why not and gives it back. Once it is sent, the buffer
    /// is this sender's, wherever it came from.
    #[inline]
    pub fn push(
        &mut self,
        buffer: Buffer<P>,
        offloads: Offloads,
    ) -> Result<(), (SendError, Buffer<P>)> {
        let index = match self.queues.len() {
            1 => 0,
            _ => self.prioritizer.priority(&buffer, offloads.vlan),
        };
        let ours = buffer.is_on(self.prioritizer.common.device.bus());
        let (Some(Some(queue)), true) = (self.queues.get_mut(usize::from(index)), ours) else {
            return Err((SendError::ForeignBuffer, buffer));
        };
        self.busy |= 1u8.wrapping_shl(index.into());
        let frame = Frame { offloads, ..Frame::new(&buffer, buffer.address()) };
        // SAFETY: the buffer is this card's, and `sent` keeps it until the card is done.
        let outcome = queue.raw.stage(
            #[inline(always)]
            |burst| unsafe { burst.push(frame, ()) },
        );
        match outcome {
            Ok(()) => mem::forget(queue.sent.push(buffer)),
            Err((error, ())) => return Err((error, buffer)),
        }
        Ok(())
    }

    /// Has `fill` write a frame of `len` bytes in place, and pushes it.
    #[inline]
    pub fn push_with(
        &mut self,
        len: usize,
        offloads: Offloads,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), SendError> {
        let mut buffer = self.allocate(len)?;
        fill(&mut buffer);
        self.push(buffer, offloads).map_err(|(error, buffer)| {
            self.recycle(buffer);
            self.make_room();
            error
        })
    }

    /// [`push_with`](Self::push_with) for a frame of each length, at less cost for each. It stops
    /// at the first frame that is not taken, and says why and how many were.
    #[inline]
    pub fn push_burst(
        &mut self,
        lens: impl IntoIterator<Item = usize>,
        offloads: Offloads,
        fill: impl FnMut(&mut [u8]),
    ) -> Result<(), (SendError, usize)> {
        let (lens, mut pushed) = (lens.into_iter(), 0);
        if self.pool.free.len() < lens.size_hint().0.max(1) {
            self.make_room();
        }
        let outcome = match self.queues.len() {
            1 => self.push_runs::<true>(lens, offloads, fill, &mut pushed),
            _ => self.push_runs::<false>(lens, offloads, fill, &mut pushed),
        };
        outcome.map_err(|error| {
            self.make_room();
            (error, pushed)
        })
    }

    /// Only polling makes room, or takes a failed queue back to work.
    #[inline(never)]
    fn make_room(&mut self) {
        self.flush();
        self.reclaim();
    }

    /// Frames that follow each other to one queue share a raw burst.
    #[inline(always)]
    fn push_runs<const ONE_QUEUE: bool>(
        &mut self,
        mut lens: impl Iterator<Item = usize>,
        offloads: Offloads,
        mut fill: impl FnMut(&mut [u8]),
        pushed: &mut usize,
    ) -> Result<(), SendError> {
        let Self { queues, pool, prioritizer, busy, .. } = self;
        // `written` is the length of a frame that the pool's next buffer has already, for `index`.
        let (mut index, mut written) = (0, None);
        while let Some(Some(queue)) = queues.get_mut(usize::from(index)) {
            if pool.free.is_empty() {
                return lens.next().map_or(Ok(()), |_| Err(SendError::Full));
            }
            let (run, before) = (index, queue.raw.stats().frames);
            let end = queue.raw.stage(
                #[inline(always)]
                |burst| {
                    for buffer in pool.free.front_run() {
                        let (address, is_written) = (buffer.address(), written.is_some());
                        let Some(len) = written.take().or_else(|| lens.next()) else {
                            return RunEnd::Last;
                        };
                        let Some(bytes) = buffer.first(len) else { return RunEnd::SmallBuffer };
                        if !is_written {
                            fill(bytes);
                            if !ONE_QUEUE {
                                index = prioritizer.priority(bytes, offloads.vlan);
                            }
                            if index != run {
                                written = Some(len);
                                break;
                            }
                        }
                        let frame = Frame { offloads, ..Frame::new(bytes, address) };
                        // SAFETY: the pool has only buffers of this card, and those of the run go
                        // to `sent`, which keeps them until the card is done.
                        if let Err((error, ())) = unsafe { burst.push(frame, ()) } {
                            return RunEnd::Refused(error);
                        }
                    }
                    RunEnd::More
                },
            );
            let frames = queue.raw.stats().frames.wrapping_sub(before) as usize;
            *pushed = pushed.wrapping_add(pool.free.move_to(&mut queue.sent, frames));
            *busy |= u8::from(!queue.raw.is_idle()).wrapping_shl(run.into());
            match end {
                RunEnd::More => {}
                RunEnd::Last => break,
                RunEnd::SmallBuffer => return Err(pool.skip()),
                RunEnd::Refused(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Sends the frames that were pushed, with one doorbell and one completion for each queue.
    #[inline]
    pub fn flush(&mut self) {
        for index in indices(self.busy) {
            if let Some(Some(queue)) = self.queues.get_mut(index) {
                queue.raw.flush();
            }
        }
    }

    /// Frees the buffers of the frames that are done, and returns their count. It also takes a
    /// failed queue a step towards working again.
    pub fn reclaim(&mut self) -> u32 {
        let mut count = 0u32;
        for index in indices(self.busy) {
            if let Some(Some(queue)) = self.queues.get_mut(index) {
                let freed = queue.raw.complete(|(), _| ());
                self.pool.put_from(&mut queue.sent, freed as usize);
                count = count.wrapping_add(freed);
                self.busy &= !u8::from(queue.raw.is_idle()).wrapping_shl(index as u32);
            }
        }
        count
    }

    /// Whether every frame that was pushed has been reclaimed, and no recovery is under way.
    pub fn is_idle(&self) -> bool {
        self.busy == 0
    }

    /// As [`RawSender::arm`], for the frames that have been pushed so far.
    #[must_use]
    pub fn arm(&mut self) -> Option<Duration> {
        indices(self.busy).filter_map(|index| self.queues.get_mut(index)?.as_mut()?.raw.arm()).min()
    }

    fn all(&self) -> impl Iterator<Item = &RawSender<P, ()>> {
        self.queues.iter().flatten().map(|queue| &queue.raw)
    }

    /// The size of its buffers.
    pub fn buffer_bytes(&self) -> u32 {
        self.buffer_bytes
    }

    /// As [`Ethernet::longest_frame`].
    pub fn longest_frame(&self) -> u32 {
        self.prioritizer.common.longest_frame()
    }

    /// Whether the card takes the checksum [`Offloads`].
    pub fn fills_in_checksums(&self) -> bool {
        self.prioritizer.common.device.caps().current.ethernet.csum_cap()
    }

    /// The names of its queues in calls to its [`Ethernet`], in order of priority.
    pub fn ids(&self) -> impl Iterator<Item = QueueId> {
        self.all().map(RawSender::id)
    }

    /// The health of the first queue that is not working, if there is one.
    pub fn health(&self) -> Health {
        let ailing = self.all().map(RawSender::health).find(|&health| health != Health::Working);
        ailing.unwrap_or(Health::Working)
    }

    /// What its queues have done together.
    pub fn stats(&self) -> SendStats {
        self.all().map(RawSender::stats).fold(SendStats::default(), |sum, queue| SendStats {
            frames: sum.frames.wrapping_add(queue.frames),
            bytes: sum.bytes.wrapping_add(queue.bytes),
            faults: sum.faults.wrapping_add(queue.faults),
            restarts: sum.restarts.wrapping_add(queue.restarts),
        })
    }

    /// As [`RawSender::restore`], for each of its queues. It keeps its buffers, and drops the frames
    /// that had not left. May sleep.
    pub fn restore(
        &mut self,
        interface: &Ethernet<P>,
        interrupt: Option<&Interrupt<P>>,
    ) -> Result<()> {
        self.pool.check_reachable(interface.device())?;
        for queue in self.queues.iter_mut().flatten() {
            queue.end(&mut self.pool)?;
            queue.raw.remake(interface, interrupt, Some(&self.pool.allocation))?;
        }
        (self.prioritizer, self.busy) = (interface.prioritizer(), 0);
        Ok(())
    }

    /// Ends its queues without waiting for their frames. If that fails, the memory stays allocated
    /// for as long as the card may read it. May sleep.
    pub fn destroy(mut self) -> Result<()> {
        self.queues.iter_mut().flatten().try_for_each(|queue| queue.end(&mut self.pool))
    }
}

impl<P: Platform> Drop for Sender<P> {
    /// [`Ethernet::maintain`] ends the queues.
    fn drop(&mut self) {
        let pool = self.pool.allocation.lease();
        for queue in self.queues.iter_mut().flatten() {
            iter::from_fn(|| queue.sent.pop()).for_each(|buffer| buffer.abandon(&pool));
        }
    }
}
