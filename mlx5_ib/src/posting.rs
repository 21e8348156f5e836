//! What every queue has in common: why a post fails, and what is kept for each request.

use core::fmt;

use mlx5_core::{Error, Host};

use crate::{Buffer, ledger};

/// Why a request was not posted. The queue is unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", self.meaning())]
pub enum PostError {
    /// The queue has no room until requests complete and their buffers are taken back.
    Full,
    /// The QP's state does not allow it yet.
    NotReady,
    /// This kind of QP, or this card, does not have the operation.
    WrongOperation,
    /// It has more buffers or inline bytes than the queue was made for.
    TooLong,
    /// Its data does not suit the operation.
    WrongData,
}

impl PostError {
    fn meaning(self) -> &'static str {
        match self {
            Self::Full => "the work queue is full",
            Self::NotReady => "the QP's state does not allow this request",
            Self::WrongOperation => "the QP does not have this operation",
            Self::TooLong => {
                "the request has more buffers or inline bytes than the queue was made for"
            }
            Self::WrongData => "the request's data does not suit its operation",
        }
    }
}

impl From<PostError> for Error {
    fn from(error: PostError) -> Self {
        match error {
            PostError::Full => Self::Full("work queue"),
            other => Self::Invalid(other.meaning()),
        }
    }
}

/// A request that was not posted, with its buffers.
pub struct Rejected<L> {
    /// Why.
    pub error: PostError,
    /// The buffers, untouched.
    pub buffers: L,
}

impl<L> fmt::Debug for Rejected<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<L> From<Rejected<L>> for Error {
    fn from(rejected: Rejected<L>) -> Self {
        rejected.error.into()
    }
}

/// The ids and buffers of a queue's requests.
pub(crate) type Ledger<P> = ledger::Ledger<Buffer<P>, <P as Host>::Allocator>;

/// Keeps those buffers that a batch posts.
pub(crate) type Holder<'a, P> = ledger::Holder<'a, Buffer<P>, <P as Host>::Allocator>;
