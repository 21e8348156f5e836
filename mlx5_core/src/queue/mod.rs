//! The queues that Ethernet and RDMA share.

mod completion_ring;
mod cq;
mod eq;
mod ethernet;
mod frame;
mod receive_ring;
mod restart;
mod send_ring;
mod sge;

pub use completion_ring::{CompletionRing, CqeFormat, Descriptor, SlotShape};
pub use cq::{Cq, CqConfig, CqControl, CqPoller, CqeSize, Mlx5Format, Moderation, Wake};
pub use eq::Eq;
pub(crate) use eq::EventRing;
pub use ethernet::{QueueState, Rq, RqConfig, Sq, SqConfig};
pub use frame::{FrameOffloads, InlineMode};
pub use receive_ring::{ReceiveBatch, ReceiveRing, ReceiveShape};
pub use restart::{Progress, Restart, WorkQueue};
pub use send_ring::{MOST_SEGMENTS, RequestControl, Segments, SendBatch, SendRing};
pub use sge::{ListEntry, Sge};

use crate::{Error, Result};

/// No ring has more than 2 to this power of entries, whatever the card says.
const LOG_MOST_ENTRIES: u8 = 22;

/// The base-2 logarithm of the smallest ring that holds `entries`, within the card's `log_limit`.
pub fn log_entries(what: &'static str, entries: u32, log_limit: u8) -> Result<u8> {
    let entries = Error::check_range(what, entries, 1, 1 << log_limit.min(LOG_MOST_ENTRIES))?;
    Ok(u32::BITS.wrapping_sub(entries.wrapping_sub(1).leading_zeros()) as u8)
}

/// Marks the branch that calls it as rare, so that the common one keeps the registers. It works
/// only in the function that has the branch.
#[cold]
#[inline]
pub fn rarely() {}

/// The position from `tail` to before `head` that a completion names by its low 16 bits.
///
/// It is counted back from `head`, which polling leaves alone, so that the work for one completion
/// does not wait for that of the one before.
#[inline(always)]
fn named_position(head: u32, tail: u32, wqe_counter: u16) -> Option<u32> {
    let later = u32::from((head as u16).wrapping_add(!wqe_counter));
    (later < head.wrapping_sub(tail)).then_some(head.wrapping_add(!later))
}

/// The `ts_format` of a queue, on a card with this `capability` for it: the free-running clock (0)
/// where that is the only one, and otherwise the card's default (1), which it always has.
pub fn time_stamp_format(capability: u8) -> u8 {
    capability.min(1)
}
