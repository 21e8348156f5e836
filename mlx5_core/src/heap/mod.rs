//! Fallible containers over the host's allocator, since a kernel has no `alloc` crate.
//!
//! Creating or growing one may sleep. Nothing else does.

mod boxed;
mod fifo;
mod map;
mod shared;
mod wheel;

pub use boxed::Boxed;
pub use fifo::Fifo;
pub use map::Map;
pub use shared::Shared;
pub use wheel::{Wheel, WheelAccess};

/// A counted right to a place in a table. The table keeps one handle, so the place is free again
/// when that is the only one. The flag is set once an unanswered command has left the place in doubt.
pub(crate) type Claim<H> = Shared<core::sync::atomic::AtomicBool, <H as crate::Host>::Allocator>;
