//! How the frames of a burst become requests.

#![allow(unsafe_code)]

use core::iter;
use core::mem::{self, ManuallyDrop};

use mlx5_core::Platform;
use mlx5_core::queue::{InlineMode, ListEntry, SendBatch, SendRing, Sge, rarely};
use mlx5_ifc::ring::FlagsWord;

use super::contexts::Contexts;
use super::frame::{Abilities, L2_INLINE, Rules, SHORTEST};
use super::health::Supervisor;
use super::{Fragment, Frame, SendError};
use crate::Offloads;
use crate::headers::{ADDRESSES, CUSTOMER_VLAN, Headers, TAG};

/// Only the last request before a doorbell asks for a completion.
const QUIET: FlagsWord = FlagsWord::new();

/// Frames that are being posted.
pub struct Burst<'a, P: Platform, T> {
    /// The sender rings the doorbell, not the batch.
    batch: ManuallyDrop<SendBatch<'a, P>>,
    contexts: &'a mut Contexts<P, T>,
    supervisor: &'a Supervisor<P>,
    abilities: &'a Abilities,
    lkey: u32,
    /// How many lengths from [`SHORTEST`] on need no plan, with nothing inlined.
    bare_lengths: u16,
    /// The same, with the Ethernet header inlined. One of the two is zero.
    inlined_lengths: u16,
    staged: Staged,
}

/// What a burst has posted.
#[derive(Default)]
pub(super) struct Staged {
    /// The position of the last request.
    pub newest: u32,
    pub frames: u32,
    pub bytes: u64,
}

impl<'a, P: Platform, T> Burst<'a, P, T> {
    #[inline(always)]
    pub(super) fn new(
        ring: &'a mut SendRing<P>,
        contexts: &'a mut Contexts<P, T>,
        supervisor: &'a Supervisor<P>,
        abilities: &'a Abilities,
        lkey: u32,
    ) -> Self {
        let common = &supervisor.attached.common;
        let lengths = common.longest_frame().saturating_sub(const { SHORTEST as u32 - 1 }) as u16;
        let (bare_lengths, inlined_lengths) = match common.inline_mode_now() {
            _ if !supervisor.is_working() || !abilities.checksums => (0, 0),
            InlineMode::None => (lengths, 0),
            InlineMode::L2 => (0, lengths),
            InlineMode::Ip | InlineMode::Transport => (0, 0),
        };
        let (batch, staged) = (ManuallyDrop::new(ring.batch()), Staged::default());
        Self { batch, contexts, supervisor, abilities, lkey, bare_lengths, inlined_lengths, staged }
    }

    /// Makes the requests part of the ring, without telling the card.
    #[inline(always)]
    pub(super) fn finish(mut self) -> Option<Staged> {
        self.batch.defer();
        Some(self.staged).filter(|staged| staged.frames > 0)
    }

    /// Posts a frame, or says why not and gives `context` back. A short frame is padded.
    ///
    /// # Safety
    ///
    /// The head and the fragments are mapped for this card to read, and the head's mapping holds
    /// the same bytes as its slice. They stay so until the queue gives `context` back.
    #[inline(always)]
    pub unsafe fn push(&mut self, frame: Frame<'_>, context: T) -> Result<(), (SendError, T)> {
        let position = self.batch.next_position();
        // SAFETY: the caller's promise is passed on.
        match unsafe { self.post(frame) } {
            Ok(()) => {
                self.contexts.put(position, context);
                self.staged.newest = position;
                self.staged.frames = self.staged.frames.wrapping_add(1);
                Ok(())
            }
            Err(error) => Err((error, context)),
        }
    }

    #[inline(always)]
    unsafe fn post(&mut self, frame: Frame<'_>) -> Result<(), SendError> {
        let Frame { head, address, fragments, offloads } = frame;
        // Most frames are one piece of ordinary length, and take one block of a constant shape.
        if fragments.is_empty() && offloads.mss == 0 && offloads.vlan.is_none() {
            let beyond_shortest = head.len().wrapping_sub(SHORTEST);
            if beyond_shortest < self.bare_lengths.into() {
                // SAFETY: the caller's promise is passed on.
                return unsafe { self.post_plain(&[], head.len(), address, offloads) };
            }
            if let (true, Some(header)) =
                (beyond_shortest < self.inlined_lengths.into(), head.first_chunk::<L2_INLINE>())
            {
                if !Headers(header).has_two_tags() {
                    // SAFETY: the caller's promise is passed on.
                    return unsafe { self.post_plain(header, head.len(), address, offloads) };
                }
            }
        }
        rarely();
        let Self { supervisor, abilities, lkey, .. } = *self;
        let frame = Frame { head, address, fragments, offloads };
        // SAFETY: the caller's promise is passed on.
        let len = self.batch.lend(|batch| unsafe {
            post_planned(batch, self.contexts, supervisor, abilities, lkey, &frame)
        })?;
        self.staged.bytes = self.staged.bytes.wrapping_add(len.into());
        Ok(())
    }

    #[inline(always)]
    unsafe fn post_plain(
        &mut self,
        inlined: &[u8],
        len: usize,
        address: u64,
        offloads: Offloads,
    ) -> Result<(), SendError> {
        let rest = after(inlined.len(), len, address);
        let rest = [Sge::new(rest.address, rest.len, self.lkey).ok_or(SendError::TooLong)?];
        // SAFETY: the caller answers for the frame.
        if unsafe { self.batch.post_frame(QUIET, offloads, inlined, &rest) }.is_none() {
            rarely();
            return Err(SendError::Full);
        }
        self.staged.bytes = self.staged.bytes.wrapping_add(len as u64);
        Ok(())
    }
}

/// What is left of the `len` bytes at `address` after `inlined`.
#[inline(always)]
fn after(inlined: usize, len: usize, address: u64) -> Fragment {
    Fragment {
        address: address.wrapping_add(inlined as u64),
        len: len.wrapping_sub(inlined) as u32,
    }
}

/// Posts any frame, and returns its length.
///
/// # Safety
///
/// As for [`Burst::push`].
#[inline(never)]
unsafe fn post_planned<P: Platform, T>(
    batch: &mut SendBatch<'_, P>,
    contexts: &mut Contexts<P, T>,
    supervisor: &Supervisor<P>,
    abilities: &Abilities,
    lkey: u32,
    frame: &Frame<'_>,
) -> Result<u32, SendError> {
    if !supervisor.is_working() {
        return Err(SendError::NotWorking);
    }
    let (common, head) = (&supervisor.attached.common, frame.head);
    let (inline_mode, longest) = (common.inline_mode_now(), common.longest_frame());
    let plan = Rules { abilities: *abilities, inline_mode, longest }.plan(frame)?;
    let tag = (u32::from(CUSTOMER_VLAN) << 16 | u32::from(plan.tag.unwrap_or(0))).to_be_bytes();
    let (split, tag_len) = if plan.tag.is_some() { (ADDRESSES, TAG) } else { (0, 0) };
    let inlined = plan.inlined.wrapping_add(tag_len).wrapping_add(plan.padding);
    if SendBatch::<P>::frame_segments(inlined, plan.buffers) > abilities.most_segments.into() {
        return Err(SendError::TooManyFragments);
    }
    let pieces = [
        head.get(..split),
        tag.get(..tag_len),
        head.get(split..plan.inlined),
        [0; SHORTEST].get(..plan.padding),
    ];
    let buffers = iter::once(after(plan.inlined, head.len(), frame.address))
        .chain(frame.fragments.iter().copied())
        .filter_map(|piece| Some(Sge::new(piece.address, piece.len, lkey)?.segment()));
    // SAFETY: the plan counted the pieces that are not empty, and their sum is far below the
    // 2 GiB at which one would have no entry. The caller answers for their memory.
    let position = unsafe {
        let pieces = pieces.map(Option::unwrap_or_default);
        batch.post_frame_parts(QUIET, plan.offloads, pieces, plan.buffers, buffers)
    };
    // A burst that a panic has cut short may have left contexts where the later blocks are.
    let second = position.ok_or(SendError::Full)?.wrapping_add(1);
    contexts.take_each(second, batch.next_position(), mem::forget);
    Ok(plan.len)
}
