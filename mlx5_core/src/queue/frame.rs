//! Send requests that carry an Ethernet frame.

#![allow(unsafe_code)]

use core::mem::offset_of;

use mlx5_ifc::ring::{DataSegment, EthernetSegment, FlagsWord, SEGMENT, wqe_opcode};

use super::{ListEntry, RequestControl, SendBatch};
use crate::{Device, Error, Firmware, Platform, Result};

/// How much of a frame the card needs in the request itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum InlineMode {
    /// Nothing.
    None = 0,
    /// The Ethernet header and one VLAN tag.
    L2 = 1,
    /// Up to the end of the IP header.
    Ip = 2,
    /// Up to the end of the TCP or UDP header.
    Transport = 3,
}

impl InlineMode {
    /// The least that this card needs. May sleep.
    pub fn required<P: Platform>(device: &Device<P>) -> Result<Self> {
        match device.caps().current.ethernet.wqe_inline_mode() {
            0 => Ok(Self::L2),
            1 => match device.read_vport(|context| context.min_wqe_inline_mode())? {
                0 => Ok(Self::None),
                1 => Ok(Self::L2),
                2 => Ok(Self::Ip),
                3 => Ok(Self::Transport),
                other => Err(Error::Unusable { what: "inline mode", value: other.into() }),
            },
            _ => Ok(Self::None),
        }
    }
}

/// What the card does to a frame as it sends it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FrameOffloads {
    /// Fill in the IPv4 header checksum.
    pub ip_checksum: bool,
    /// Fill in the TCP or UDP checksum.
    pub transport_checksum: bool,
    /// Cut a TCP segment into frames with this much payload; 0 for none.
    pub mss: u16,
    /// A VLAN tag to insert: its priority, drop bit and id.
    pub vlan: Option<u16>,
}

/// Where inlined bytes start: in the last two of the segment after the control segment.
const INLINE_START: usize = SEGMENT + offset_of!(EthernetSegment, inline_start);

// An `EthernetSegment` is made as two words, which would otherwise be stored in pieces.
const _: () = assert!(
    offset_of!(EthernetSegment, checksum_flags) == 4
        && offset_of!(EthernetSegment, mss) == 6
        && offset_of!(EthernetSegment, inline_size) == 12
        && offset_of!(EthernetSegment, inline_start) == 14
);

impl<P: Platform> SendBatch<'_, P> {
    /// The segments of a request with `inlined` bytes and `buffers` entries.
    #[inline(always)]
    pub fn frame_segments(inlined: usize, buffers: usize) -> usize {
        inlined.saturating_add(INLINE_START).div_ceil(SEGMENT).saturating_add(buffers)
    }

    /// Posts a frame that starts with `inlined` and goes on in `rest`, as [`post`](Self::post)
    /// does. A frame that is inlined whole has an empty `rest`.
    ///
    /// LSO needs all headers inlined. A VLAN tag needs `wqe_vlan_insert`, and nothing inlined.
    ///
    /// # Safety
    ///
    /// The card may read `rest` until the request completes or the queue is reset or gone.
    #[inline(always)]
    pub unsafe fn post_frame(
        &mut self,
        flags: FlagsWord,
        offloads: FrameOffloads,
        inlined: &[u8],
        rest: &[impl ListEntry],
    ) -> Option<u32> {
        // SAFETY: the caller's promise is passed on, and the count is the list's.
        unsafe {
            self.post_frame_parts(
                flags,
                offloads,
                [inlined],
                rest.len(),
                rest.iter().map(ListEntry::segment),
            )
        }
    }

    /// [`post_frame`](Self::post_frame) with the inlined bytes in pieces, and `rest` made on the fly.
    ///
    /// # Safety
    ///
    /// As for [`post_frame`](Self::post_frame), and `rest` has exactly `buffers` entries.
    #[inline(always)]
    pub unsafe fn post_frame_parts<const PIECES: usize>(
        &mut self,
        flags: FlagsWord,
        offloads: FrameOffloads,
        pieces: [&[u8]; PIECES],
        buffers: usize,
        rest: impl Iterator<Item = DataSegment>,
    ) -> Option<u32> {
        let inlined = pieces.iter().fold(0usize, |len, piece| len.saturating_add(piece.len()));
        let flag = |is_set, flag: u8| if is_set { u32::from(flag) << 24 } else { 0 };
        let work = flag(offloads.ip_checksum, EthernetSegment::L3_CHECKSUM)
            | flag(offloads.transport_checksum, EthernetSegment::L4_CHECKSUM)
            | u32::from(offloads.mss);
        let inline = match offloads.vlan {
            None => (inlined as u32) << 16,
            Some(_) if inlined > 0 => return None,
            Some(tag) => u32::from(EthernetSegment::INSERT_VLAN) << 16 | u32::from(tag),
        };
        let ethernet = [u64::from(work).to_be(), u64::from(inline).to_be()];
        let opcode = if offloads.mss == 0 { wqe_opcode::SEND } else { wqe_opcode::LSO };
        let headers = Self::frame_segments(inlined, 0);
        let segments = headers.saturating_add(buffers);
        // SAFETY: these are the segments that were counted, and the caller answers for `rest`.
        unsafe {
            self.post(
                RequestControl { opcode, flags, immediate: 0 },
                segments,
                #[inline(always)]
                |request| {
                    request.put(1, ethernet);
                    let mut offset = INLINE_START;
                    for piece in pieces {
                        if !piece.is_empty() {
                            request.put_bytes(offset, piece);
                        }
                        offset = offset.wrapping_add(piece.len());
                    }
                    let mut index = headers;
                    rest.for_each(|buffer| {
                        request.put(index, buffer);
                        index = index.wrapping_add(1);
                    });
                },
            )
        }
    }
}
