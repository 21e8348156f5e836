//! RDMA verbs for mlx5 (ConnectX) cards, over RoCE and InfiniBand.
//!
//! [`Verbs`] is the RDMA side of an open device. A [`Qp`] is made on it and connected to a peer;
//! requests are posted to its queues in batches; and each [`Completion`] from a
//! [`CompletionQueue`] is handed back to the queue that it names.
//!
//! ```
//! use mlx5_core::{Config, Device};
//! use mlx5_ib::*;
//! use mlx5_sim::{Profile, Sim};
//!
//! let device = Device::open(Sim::new(Profile::Cx6dx), &Config::default())?;
//! let verbs = Verbs::open(&device)?;
//! let mac = device.permanent_mac()?;
//! let source = verbs.add_gid(GidEntry::roce_v2([192, 0, 2, 1].into(), mac))?;
//! let (pd, eq) = (Pd::allocate(&device)?, Eq::create(&device, 1, 0)?);
//! let cq = CompletionQueue::create(&eq, &CqConfig::new(128))?;
//! let mut qp = Qp::create(&verbs, &QpConfig::new(QpKind::Reliable, &pd, &cq))?;
//!
//! // ToS 106 is DSCP 26. Here the QP is its own peer.
//! let route = GlobalRoute { traffic_class: 106, ..GlobalRoute::new(source, source.entry.gid) };
//! qp.connect(&Connection::new(Address::roce(mac, route), qp.number()))?;
//! assert_eq!(qp.query()?.primary_address_path().dscp(), 26);
//!
//! drop((qp, cq, eq, pd)); // `close` destroys what was dropped
//! verbs.close()?;
//! device.close()?;
//! # Ok::<(), mlx5_core::Error>(())
//! ```
//!
//! The `transfer` and `paced` examples move data between two simulated cards.

#![no_std]
#![warn(clippy::arithmetic_side_effects, clippy::indexing_slicing)]
#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod address;
mod completion;
mod connect;
mod cq;
mod fast_region;
mod gid;
mod ledger;
mod limits;
pub mod mlx4;
mod posting;
mod qp;
mod receive;
mod region;
mod request;
mod send;
mod srq;
mod static_rate;
pub mod uverbs;
mod verbs;

pub use address::{Address, AddressHandle, GlobalRoute, LinkAddress};
pub use completion::{Cause, Extra, Failure, Outcome, Sender, Sent};
pub use connect::Connection;
pub use cq::{Completion, CompletionQueue, QueueId};
pub use fast_region::FastRegion;
pub use gid::{Gid, GidEntry, GidType, SourceGid};
pub use limits::{AtomicOrder, DeviceLimits, LinkLayer, PacingLimits};
pub use mlx5_core::queue::{CqConfig, CqeSize, Eq, Moderation, Sge, Wake};
pub use mlx5_core::{Access, Pd, RateLimit};
pub use posting::{PostError, Rejected};
pub use qp::{
    AlternatePath, Migration, Mtu, Qp, QpAttributes, QpConfig, QpEvent, QpKind, QpSizes, QpState,
};
pub use receive::{ReceiveQueue, Receives};
pub use region::{Buffer, BufferList, MemoryRegion, Remote};
pub use request::{Datagram, Operation, SendFlags};
pub use send::{SendQueue, Sends};
pub use srq::{SharedReceiveQueue, SharedReceives, SrqEvent};
pub use static_rate::StaticRate;
pub use verbs::{PortStatus, Verbs};
