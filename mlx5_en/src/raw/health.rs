//! What send and receive queues have in common: arming, recovery and their end.

#![allow(unsafe_code)]

use core::sync::atomic::Ordering::{Acquire, Relaxed};
use core::time::Duration;

use mlx5_core::heap::Boxed;
use mlx5_core::host::HostBox;
use mlx5_core::queue::{Progress, Restart, Wake};
use mlx5_core::{Error, Platform, Result};

use crate::interface::{Attachment, Signals};

/// Whether a queue carries frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// It does.
    Working,
    /// It failed and is on its way back, one step each time that it is polled.
    Recovering,
    /// It cannot come back by itself, because its CQ or the card has failed. Restore or destroy it.
    /// Once a card that failed has been reset, the next poll gives back all that was outstanding.
    Broken(Error),
}

enum State<P: Platform> {
    Working,
    Recovering {
        restart: Restart<P>,
        pause: Duration,
    },
    /// The card may still have its requests.
    Broken(Error),
    /// The card has let go of its requests, and the host has had them back.
    Flushed(Error),
}

/// A queue's tie to its interface, and its state.
pub struct Supervisor<P: Platform> {
    pub attached: Attachment<P>,
    state: HostBox<P, State<P>>,
    /// Whether `state` is `Working`, where the packet loop finds it at once.
    working: bool,
    events_counted: u8,
}

impl<P: Platform> Supervisor<P> {
    pub fn new(attached: Attachment<P>) -> Result<Self> {
        let state = Boxed::new(State::Working, attached.common.device.allocator())?;
        Ok(Self { attached, state, working: true, events_counted: 0 })
    }

    #[inline(always)]
    pub fn is_working(&self) -> bool {
        self.working
    }

    /// Whether [`attend`](Self::attend) has anything to do.
    #[inline(always)]
    pub fn needs_attention(&self) -> bool {
        !self.working || self.attached.signals.alerts.load(Relaxed) != 0
    }

    pub fn health(&self) -> Health {
        match (&*self.state, self.attached.common.device.failure()) {
            (_, Some(error)) | (&(State::Broken(error) | State::Flushed(error)), None) => {
                Health::Broken(error)
            }
            (State::Working, None) => Health::Working,
            (State::Recovering { .. }, None) => Health::Recovering,
        }
    }

    fn enter(&mut self, state: State<P>) {
        self.working = matches!(state, State::Working);
        *self.state = state;
    }

    /// Asks the card about the queue and restarts it if it has failed, or with `certain` anyway.
    #[cold]
    pub fn suspect(&mut self, certain: bool) {
        if self.working {
            let restart = Restart::new(self.attached.queue);
            self.enter(State::Recovering { restart, pause: Duration::ZERO });
        }
        if let (State::Recovering { restart, .. }, true) = (&mut *self.state, certain) {
            restart.insist();
        }
    }

    /// Takes recovery as far as it goes without waiting.
    ///
    /// # Safety
    ///
    /// `reset` resets the queue's ring before it does anything that can unwind. It is called
    /// while the queue is in the reset state, or once the card has stopped.
    #[cold]
    pub unsafe fn attend(&mut self, reset: &mut dyn FnMut()) {
        let alerts = self.attached.signals.alerts.swap(0, Acquire);
        let device = &self.attached.common.device;
        let (stopped, failure) = (device.is_stopped(), device.failure());
        if matches!(*self.state, State::Flushed(_)) {
            return;
        } else if stopped {
            self.enter(State::Flushed(failure.unwrap_or(Error::Closed)));
            self.attached.cq.poll(u32::MAX, |_| ());
            return reset();
        } else if let Some(failure) = failure {
            self.enter(State::Broken(failure));
        } else if alerts & Signals::CQ_FAILED != 0 {
            self.enter(State::Broken(Error::Stalled("writing to a completion queue")));
        } else if alerts != 0 {
            self.suspect(alerts & Signals::RESTART != 0);
        }
        // One reset a call, so that a card that never leaves reset cannot hold the packet loop.
        for _ in 0..2 {
            let State::Recovering { restart, pause } = &mut *self.state else { return };
            // SAFETY: the interface keeps the queue until its owner ends it, the ring is reset
            // below, and a broken queue is never advanced.
            match unsafe { restart.advance(&self.attached.common.device) } {
                Ok(Progress::Waiting(wait)) => return *pause = wait,
                Ok(Progress::InReset) => {
                    // What is left in the CQ names requests that the ring is about to forget.
                    self.attached.cq.poll(u32::MAX, |_| ());
                    reset();
                }
                Ok(Progress::Ready) => self.enter(State::Working),
                Err(error) => self.enter(State::Broken(error)),
            }
        }
    }

    pub fn arm(&mut self) -> Option<Duration> {
        let attached = &mut *self.attached;
        if attached.interrupts && !matches!(*self.state, State::Broken(_) | State::Flushed(_)) {
            let events = attached.signals.events.load(Acquire);
            // The sequence number has two bits.
            for _ in 0..events.wrapping_sub(self.events_counted) & 3 {
                attached.cq.acknowledge_event();
            }
            self.events_counted = events;
            attached.cq.arm(Wake::Any);
        }
        match *self.state {
            State::Recovering { pause, .. } => Some(pause),
            _ => (attached.signals.alerts.load(Relaxed) != 0).then_some(Duration::ZERO),
        }
    }

    /// Ends the queue on the card, if that has not been tried. `Ok` means that the card has let go
    /// of its requests, which the caller then takes back. May sleep.
    pub fn end(&mut self) -> Result<()> {
        let common = &self.attached.common;
        // A command that is still to run could meet a new queue with this one's number.
        if let State::Recovering { restart, .. } = &mut *self.state {
            restart.finish(&common.device);
        }
        let ended = self.attached.end();
        self.enter(ended.map_or_else(State::Broken, |()| State::Flushed(Error::Closed)));
        ended
    }
}
