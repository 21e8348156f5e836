//! A command that is with the card.

use core::sync::atomic::Ordering::Relaxed;
use core::task::Poll;
use core::time::Duration;

use super::{CommandQueue, Taken};
use crate::backend::Summary;
use crate::{Dump, Error, Half, Platform, Result};

/// A command that [`Device::submit`](crate::Device::submit) has sent.
///
/// Dropping it gives up on the reply. The slot is reused once the card has finished with it.
#[must_use]
pub struct Pending<P: Platform> {
    queue: CommandQueue<P>,
    taken: Option<Taken<P>>,
    summary: Summary,
    deadline: Duration,
}

impl<P: Platform> Pending<P> {
    pub(super) fn new(
        queue: CommandQueue<P>,
        taken: Taken<P>,
        summary: Summary,
        deadline: Duration,
    ) -> Self {
        Self { queue, taken: Some(taken), summary, deadline }
    }

    /// Looks for the reply, and copies it to `output`, which has the submitted length. A refusal
    /// or a timeout is an error. Never sleeps.
    ///
    /// Between polls the host has to [maintain](crate::Device::maintain) the card, or else
    /// [wait](crate::Device::wait_for): only those notice that it has died or needs pages.
    pub fn poll(&mut self, output: &mut [u8]) -> Poll<Result<()>> {
        match self.poll_delivery(output) {
            Some(delivered) => Poll::Ready(delivered.and_then(|()| self.summary.check(output))),
            None => Poll::Pending,
        }
    }

    /// Sleeps until a poll would be ready, and calls `meanwhile` before each sleep.
    pub(crate) fn wait(&mut self, meanwhile: &mut dyn FnMut()) {
        self.queue.wait_for(meanwhile, || {
            let is_open = self.queue.bus().platform().now() < self.deadline
                && self.taken.as_mut().is_some_and(|taken| taken.slot.is_with_card())
                && self.queue.check_running().is_ok();
            (!is_open).then_some(())
        });
    }

    /// [`poll`](Self::poll) without a look at firmware's status.
    pub(super) fn poll_delivery(&mut self, output: &mut [u8]) -> Option<Result<()>> {
        let (platform, command) = (self.queue.bus().platform(), self.summary.command);
        // The clock comes first: a thread that is held up here must not time out a finished command.
        let late = platform.now() >= self.deadline;
        let Some(mut taken) = self.taken.take() else {
            return Some(Err(Error::Invalid("the command has already ended")));
        };
        if taken.slot.is_with_card() {
            let failure = (self.queue.check_running().err())
                .or_else(|| late.then(|| self.queue.explain_timeout(command)));
            match failure {
                Some(_) => self.queue.abandon_slot(taken),
                None => self.taken = Some(taken),
            }
            return failure.map(Err);
        }
        platform.read_barrier();
        let delivered = taken.slot.unload(output, self.queue.0.verify.load(Relaxed));
        self.queue.free_slot(taken);
        if delivered.is_ok() {
            platform.trace(Dump { command, half: Half::Output, bytes: output });
        }
        Some(delivered)
    }
}

impl<P: Platform> Drop for Pending<P> {
    fn drop(&mut self) {
        if let Some(taken) = self.taken.take() {
            self.queue.abandon_slot(taken);
        }
    }
}
