//! Ways for a test to watch commands and to make firmware slow or wrong.

use std::time::Duration;

use mlx5_ifc::{Opcode, Status};

use crate::clock::Timer;
use crate::command_queue::DeliveryError;
use crate::firmware::write_status;
use crate::{Card, Condition};

/// What becomes of a command. [`Card::execute`] has no queue to wait in, so there
/// `Undelivered` is an internal error, and only `Reply` and `Fail` differ from `Pass`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Firmware runs it.
    Pass,
    /// These bytes are the reply, cut or padded with zeros. Firmware does not see the command.
    Reply(Vec<u8>),
    /// It fails with this status and syndrome. Firmware does not see it.
    Fail(Status, u32),
    /// Firmware runs it after this long on the card's clock.
    Delay(Duration),
    /// It waits for [`Card::release`].
    Hold,
    /// Its descriptor comes back with this status.
    Undelivered(DeliveryError),
    /// Firmware runs it, and its descriptor never comes back.
    LoseReply,
    /// It completes without an event.
    LoseEvent,
    /// Firmware runs it, and its descriptor comes back with another token.
    BadToken,
    /// Firmware runs it, and its descriptor comes back with a wrong signature.
    BadSignature,
}

/// A command and its reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CommandRecord {
    /// When it completed, on the card's clock.
    pub time: Duration,
    /// Its slot, unless it came through [`Card::execute`].
    pub slot: Option<u8>,
    /// The token in that slot.
    pub token: Option<u8>,
    /// The whole input.
    pub input: Vec<u8>,
    /// The whole output.
    pub output: Vec<u8>,
}

impl CommandRecord {
    /// The command's opcode.
    pub fn opcode(&self) -> Opcode {
        Opcode::of(&self.input).unwrap_or(Opcode(0))
    }

    /// The reply's status.
    pub fn status(&self) -> Status {
        self.output.first().map_or(Status::BAD_OUTPUT_LENGTH, |&status| Status(status))
    }
}

type Interceptor = Box<dyn FnMut(&[u8]) -> Action + Send>;

#[derive(Default)]
pub(crate) struct Hooks {
    interceptor: Option<Interceptor>,
    log: Option<Vec<CommandRecord>>,
    events_to_lose: usize,
}

impl Hooks {
    pub fn intercept(&mut self, input: &[u8]) -> Action {
        self.interceptor.as_mut().map_or(Action::Pass, |interceptor| interceptor(input))
    }

    pub fn loses_completion_event(&mut self) -> bool {
        let loses = self.events_to_lose > 0;
        self.events_to_lose -= usize::from(loses);
        loses
    }
}

impl Card {
    /// Runs one command without the command queue. The status is in `output`.
    pub fn execute(&mut self, input: &[u8], output: &mut [u8]) {
        self.poll();
        let action = match self.choose_action(input) {
            _ if self.condition() != Condition::Working => {
                Action::Undelivered(DeliveryError::Firmware)
            }
            action => action,
        };
        self.answer(None, &action, input, output);
        self.poll();
    }

    pub(crate) fn answer(
        &mut self,
        slot_and_token: Option<(u8, u8)>,
        action: &Action,
        input: &[u8],
        output: &mut [u8],
    ) {
        output.fill(0);
        match action {
            Action::Reply(reply) => output.iter_mut().zip(reply).for_each(|(to, from)| *to = *from),
            Action::Fail(status, syndrome) => write_status(output, *status, *syndrome),
            Action::Undelivered(_) => write_status(output, Status::INTERNAL_ERROR, 0),
            _ => self.run_firmware(input, output),
        }
        if let Some(log) = &mut self.hooks.log {
            let time = Duration::from_nanos(self.now);
            let (slot, token) = slot_and_token.unzip();
            log.push(CommandRecord {
                time,
                slot,
                token,
                input: input.into(),
                output: output.into(),
            });
        }
    }

    /// Shows `interceptor` the input of each command as it arrives, and does what it says. It
    /// replaces any earlier one.
    pub fn intercept(&mut self, interceptor: impl FnMut(&[u8]) -> Action + Send + 'static) {
        self.hooks.interceptor = Some(Box::new(interceptor));
    }

    /// Lets every new command through again. Held ones stay held.
    pub fn stop_intercepting(&mut self) {
        self.hooks.interceptor = None;
    }

    /// The slots whose commands are held, with their opcodes.
    pub fn held_commands(&self) -> Vec<(u8, Opcode)> {
        let slots = (0..).zip(&self.command_queue.slots);
        let held = slots.filter_map(|(slot, command)| {
            let command = command.as_ref().filter(|command| command.action == Action::Hold)?;
            Some((slot, Opcode::of(&command.input)?))
        });
        held.collect()
    }

    /// Runs and completes the command in `slot` now, if there is one.
    pub fn release(&mut self, slot: u8) {
        self.poll();
        if usize::from(slot) < self.command_queue.slots.len() {
            self.timers.cancel(Timer::Command(slot));
            self.complete_command(slot);
        }
    }

    /// Completes the next `count` commands that would raise an event without one.
    pub fn lose_completion_events(&mut self, count: usize) {
        self.hooks.events_to_lose = count;
    }

    /// Starts to record each command that completes. The record grows until it is taken.
    pub fn log_commands(&mut self) {
        self.hooks.log.get_or_insert_default();
    }

    /// Takes the commands recorded since [`log_commands`](Self::log_commands) or the last call.
    pub fn take_commands(&mut self) -> Vec<CommandRecord> {
        self.hooks.log.as_mut().map(std::mem::take).unwrap_or_default()
    }
}
