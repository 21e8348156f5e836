//! Takes a failed SQ or RQ through reset and back to work, without sleeping.

#![allow(unsafe_code)]

use core::task::Poll;
use core::time::Duration;

use mlx5_ifc::{Layout, mbox_out, query_rq_out, query_sq_out};
use zerocopy::IntoBytes;

use super::ethernet::{QueueState, rq_change, rq_query, sq_change, sq_query};
use crate::{Device, Error, Pending, Platform, Result};

/// How often a restart that waits for the card wants to be advanced.
const PATIENCE: Duration = Duration::from_micros(100);
/// The pause after firmware refuses a step.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// The queue that a [`Restart`] is for, by its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkQueue {
    /// An SQ.
    Send(u32),
    /// An RQ.
    Receive(u32),
}

/// Where a [`Restart`] stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Advance it again after this long.
    Waiting(Duration),
    /// The card has let go of every request. The ring has to be reset now.
    InReset,
    /// The queue works.
    Ready,
}

#[derive(Clone, Copy)]
enum Step {
    Query,
    Leave(QueueState),
    Start,
}

/// The commands of one restart. Only [`finish`](Self::finish) sleeps.
pub struct Restart<P: Platform> {
    queue: WorkQueue,
    step: Step,
    pending: Option<Pending<P>>,
    not_before: Duration,
    even_if_ready: bool,
}

impl<P: Platform> Restart<P> {
    /// A restart that has not begun. It leaves a queue alone that the card calls ready.
    pub fn new(queue: WorkQueue) -> Self {
        let not_before = Duration::ZERO;
        Self { queue, step: Step::Query, pending: None, not_before, even_if_ready: false }
    }

    /// Resets the queue whatever the card calls it.
    pub fn insist(&mut self) {
        self.even_if_ready = true;
    }

    /// Looks for the last command's reply, and sends the next. A refused step is tried again. An
    /// error is final: the card may still run the command, so the queue's state cannot be known.
    ///
    /// # Safety
    ///
    /// The queue exists on `device` and is the caller's. After [`Progress::InReset`] the caller
    /// resets its ring before advancing again, and after an error it does not advance again.
    pub unsafe fn advance(&mut self, device: &Device<P>) -> Result<Progress> {
        let now = device.platform().now();
        if self.pending.is_none() && now < self.not_before {
            return Ok(Progress::Waiting(crate::time::between(now, self.not_before)));
        }
        // SAFETY: the caller's promise is passed on.
        match unsafe { self.run(device) } {
            Err(Error::Busy) => Ok(Progress::Waiting(PATIENCE)),
            Err(Error::Refused(_) | Error::Unusable { .. }) => {
                (self.step, self.not_before) = (Step::Query, device.bus().deadline(RETRY_PAUSE));
                Ok(Progress::Waiting(RETRY_PAUSE))
            }
            outcome => outcome,
        }
    }

    /// Ends the restart, and waits for the command that is with the card. May sleep.
    pub fn finish(&mut self, device: &Device<P>) {
        if let Some(pending) = &mut self.pending {
            device.wait_for(pending);
            let _ = self.reply();
        }
    }

    unsafe fn run(&mut self, device: &Device<P>) -> Result<Progress> {
        loop {
            if self.pending.is_none() {
                // SAFETY: the caller's promise is passed on.
                self.pending = Some(unsafe { self.submit(device) }?);
            }
            let Poll::Ready(state) = self.reply() else { return Ok(Progress::Waiting(PATIENCE)) };
            match state? {
                QueueState::Reset => {
                    (self.step, self.even_if_ready) = (Step::Start, false);
                    return Ok(Progress::InReset);
                }
                QueueState::Ready if !self.even_if_ready => return Ok(Progress::Ready),
                state => self.step = Step::Leave(state),
            }
        }
    }

    #[inline(never)]
    unsafe fn submit(&self, device: &Device<P>) -> Result<Pending<P>> {
        let (from, to) = match (self.step, self.queue) {
            (Step::Query, WorkQueue::Send(number)) => {
                return device.submit(sq_query(number)?.as_bytes(), query_sq_out::BYTES);
            }
            (Step::Query, WorkQueue::Receive(number)) => {
                return device.submit(rq_query(number)?.as_bytes(), query_rq_out::BYTES);
            }
            (Step::Leave(state), _) => (state, QueueState::Reset),
            (Step::Start, _) => (QueueState::Reset, QueueState::Ready),
        };
        const { assert!(mlx5_ifc::modify_sq_in::BYTES == mlx5_ifc::modify_rq_in::BYTES) };
        let mut input = [0; mlx5_ifc::modify_sq_in::BYTES];
        match self.queue {
            WorkQueue::Send(number) => sq_change(Layout::view_mut(&mut input)?, number, from, to),
            WorkQueue::Receive(number) => {
                rq_change(Layout::view_mut(&mut input)?, number, from, to)
            }
        }?;
        // SAFETY: a change of state holds no address, and the caller resets the ring in between.
        unsafe { device.submit_unchecked(&input, mbox_out::BYTES) }
    }

    /// The state that the queue is in after the command in flight.
    #[inline(never)]
    fn reply(&mut self) -> Poll<Result<QueueState>> {
        const { assert!(query_sq_out::BYTES == query_rq_out::BYTES) };
        let mut output = [0; query_sq_out::BYTES];
        let len = if matches!(self.step, Step::Query) { output.len() } else { mbox_out::BYTES };
        let Some(pending) = &mut self.pending else { return Poll::Ready(Err(Error::Busy)) };
        let outcome = core::task::ready!(pending.poll(output.get_mut(..len).unwrap_or_default()));
        self.pending = None;
        outcome?;
        Poll::Ready(match (self.step, self.queue) {
            (Step::Query, WorkQueue::Send(_)) => {
                QueueState::decode(query_sq_out::view(&output)?.sq_context().state())
            }
            (Step::Query, WorkQueue::Receive(_)) => {
                QueueState::decode(query_rq_out::view(&output)?.rq_context().state())
            }
            (Step::Leave(_), _) => Ok(QueueState::Reset),
            (Step::Start, _) => Ok(QueueState::Ready),
        })
    }
}
