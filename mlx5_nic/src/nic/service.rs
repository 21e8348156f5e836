//! Upkeep: events, health, and the way back after a failure.

use core::sync::atomic::Ordering::{AcqRel, Acquire};

use mlx5_core::{Device, Error, Event, Platform, Result};

use super::{NO_LINK, Nic, State};
use crate::{Level, Stack};

/// The most events that one call takes, so that a card that never stops cannot keep the lock.
const MOST_EVENTS: usize = 2048;

impl<P: Platform, S: Stack> Nic<P, S> {
    /// Watches the card's health, takes its events, and mends what has failed: a queue, or the whole
    /// card with the interface's settings. The host calls it every second, when
    /// [`Function::interrupt`](crate::Function::interrupt) says so, and when it is
    /// [asked to](Stack::request_service). It takes the place of [`Device::maintain`].
    pub fn service(&self) {
        let mut state = self.state();
        if !state.started {
            return;
        }
        let device = self.function.device();
        // `maintain` would reset a failed card, which can take a minute, with the link still up.
        let upkeep = device
            .check_health()
            .and_then(|()| state.ethernet().map_or_else(|_| device.maintain(), |it| it.maintain()));
        let events = self.take_events(&mut state, &device);
        let outcome = match device.failure() {
            Some(failure) => self.recover(&mut state, &device, failure),
            None => upkeep.and(events).and(self.mend(&mut state)),
        };
        if core::mem::replace(&mut state.complaint, outcome.err()) != outcome.err() {
            if let Err(error) = outcome {
                self.stack.log(Level::Warning, format_args!("{error}; trying again every second"));
            }
        }
    }

    #[inline(never)]
    fn take_events(&self, state: &mut State<P>, device: &Device<P>) -> Result<()> {
        let mut outcome = Ok(());
        for event in core::iter::from_fn(|| device.next_event()).take(MOST_EVENTS) {
            self.stack.event(event);
            match event {
                Event::Warning(symptom) => {
                    self.stack.log(Level::Warning, format_args!("{symptom}"))
                }
                // A queue learns of its failure when it is polled.
                Event::Queue { .. } | Event::CqError { .. } | Event::Lost => {
                    self.channels
                        .iter()
                        .for_each(|channel| _ = channel.wants_poll.swap(true, AcqRel));
                }
                _ => {}
            }
            match state.ethernet().map_or(Ok(None), |ethernet| ethernet.handle_event(&event)) {
                Ok(Some(link)) if state.is_running() => self.report_link(state, link),
                handled => outcome = outcome.and(handled.map(drop)),
            }
        }
        outcome
    }

    #[inline(never)]
    fn recover(&self, state: &mut State<P>, device: &Device<P>, failure: Error) -> Result<()> {
        self.report_link(state, NO_LINK);
        if state.port.is_some() && state.complaint.is_none() {
            self.stack.log(Level::Warning, format_args!("{failure}; resetting the card"));
            if let Some(report) = device.health_report() {
                self.stack.log(Level::Warning, format_args!("{report}"));
            }
        }
        // Until it has stopped, the card may still use the queues' buffers.
        let reset = device.reset();
        // Whichever thread stopped it has queued the news, which the next device will not have.
        let _ = self.take_events(state, device);
        reset?;
        self.close_port(state);
        self.function.reopen()?;
        (state.recoveries, state.qos_lost) = (state.recoveries.wrapping_add(1), true);
        self.mend(state)
    }

    /// Makes whatever the host has asked for and the card lacks.
    #[inline(never)]
    fn mend(&self, state: &mut State<P>) -> Result<()> {
        // Traffic does not wait for QoS settings that the card refuses.
        let qos = if state.qos_lost { self.function.restore_qos() } else { Ok(()) };
        state.qos_lost = qos.is_err();
        if state.port.is_none() {
            self.open_port(state)?;
            self.stack.log(Level::Notice, format_args!("the card has recovered"));
        }
        if state.is_running() && self.channels.iter().any(|it| it.broken.load(Acquire)) {
            self.stack.log(Level::Warning, format_args!("a queue has stalled; making them anew"));
            self.stop_channels(state);
            self.channels.iter().for_each(|channel| _ = channel.broken.swap(false, AcqRel));
        }
        if state.up && !state.is_running() {
            self.start_channels(state).inspect_err(|_| self.report_link(state, NO_LINK))?;
        }
        for ((index, channel), queues) in (0..=u16::MAX).zip(&*self.channels).zip(&*state.running) {
            if channel.wants_poll.swap(false, AcqRel) && queues.is_some() {
                self.stack.request_poll(index);
            }
        }
        qos
    }
}
