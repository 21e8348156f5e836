//! The hardware command queue: slots, mailbox chains, tokens and signatures.

use mlx5_ifc::*;

use crate::bus::DmaFault;
use crate::clock::{Timer, nanos};
use crate::hooks::Action;
use crate::report::ViolationKind;
use crate::{Card, Condition};

pub(crate) const LOG_SLOTS: u32 = 5;
pub(crate) const LOG_STRIDE: u32 = 6;
const SLOTS: usize = 1 << LOG_SLOTS;

/// The descriptor type of a command that arrives over PCI.
const PCI_TRANSPORT: u8 = 7;
/// How much of a mailbox lies in the descriptor.
const INLINE_BYTES: usize = 16;
const BLOCK_PAYLOAD: usize = 512;
const BLOCK_ALIGNMENT: u64 = 1024;
/// A mailbox holds at least its opcode or status word and the word after.
const MIN_MAILBOX: usize = 8;
/// Room for the addresses of two million pages.
const MAX_MAILBOX: usize = 16 << 20;

/// Values of `cmdif_checksum`: the first bit signs replies, and both together check requests.
const SIGN_OUTPUT: u8 = 1;
const CHECK_INPUT: u8 = 3;

/// Why a command did not reach firmware, as its descriptor's status says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum DeliveryError {
    /// A descriptor or block has a wrong signature.
    Signature = 0x1,
    /// A block's token is not the descriptor's.
    Token = 0x2,
    /// A block is out of sequence.
    BlockNumber = 0x3,
    /// An output block is not aligned.
    OutputAlignment = 0x4,
    /// An input block is not aligned.
    InputAlignment = 0x5,
    /// Firmware failed, or could not reach a block.
    Firmware = 0x6,
    /// The input length is out of range, or its chain ends early.
    InputLength = 0x7,
    /// The output length is out of range, or its chain ends early.
    OutputLength = 0x8,
    /// The descriptor's type is wrong.
    DescriptorType = 0x10,
}

impl From<DmaFault> for DeliveryError {
    fn from(_: DmaFault) -> Self {
        Self::Firmware
    }
}

/// A command that the card has fetched and not yet completed.
pub(crate) struct Pending {
    entry_address: u64,
    entry: cmd_queue_entry,
    /// `cmdif_checksum` when it was posted.
    checksum: u8,
    pub input: Vec<u8>,
    pub action: Action,
}

#[derive(Default)]
pub(crate) struct CommandQueue {
    pub address: Option<u64>,
    pub slots: [Option<Pending>; SLOTS],
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Input,
    Output,
}

fn xor(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, byte| sum ^ byte)
}

/// The bytes of a block that its control signature covers, that signature included.
fn control_bytes(block: &cmd_if_box) -> &[u8] {
    &block.as_ref()[BLOCK_PAYLOAD..cmd_if_box::BYTES - 1]
}

fn sign_block(block: &mut cmd_if_box) {
    block.set_ctrl_signature(block.ctrl_signature() ^ !xor(control_bytes(block)));
    block.set_signature(block.signature() ^ !xor(block.as_ref()));
}

/// A pointer with the low bits that its field leaves out, which must be zero.
fn pointer(bytes: &[u8], offset: usize) -> u64 {
    bytes[offset..].first_chunk().copied().map_or(0, u64::from_be_bytes)
}

impl Card {
    pub(crate) fn ring_commands(&mut self, slots: u32) {
        let Some(queue) = self.command_queue.address else {
            return self.queue_violation("the doorbell rang before the queue was published".into());
        };
        for slot in (0..SLOTS as u8).filter(|slot| slots >> slot & 1 == 1) {
            // A fault may have struck at the command before.
            if self.takes_commands() {
                self.fetch_command(slot, queue + (u64::from(slot) << LOG_STRIDE));
            }
        }
    }

    fn takes_commands(&self) -> bool {
        self.condition() == Condition::Working && self.command_queue.address.is_some()
    }

    fn queue_violation(&self, message: String) {
        self.violations.report(ViolationKind::CommandQueue, message);
    }

    fn fetch_command(&mut self, slot: u8, entry_address: u64) {
        if self.command_queue.slots[usize::from(slot)].is_some() {
            return self.queue_violation(format!("slot {slot} rang again before it completed"));
        }
        let mut entry = cmd_queue_entry::new();
        if self.dma.read("a command descriptor", entry_address, entry.as_mut()).is_err() {
            return;
        }
        if !entry.ownership() {
            return self.queue_violation(format!("slot {slot} rang while software owns it"));
        }
        let checksum = self.caps.general.cmdif_checksum();
        let mut command =
            Pending { entry_address, entry, checksum, input: Vec::new(), action: Action::Pass };
        command.action = match self.read_input(&mut command) {
            Ok(()) => self.choose_action(&command.input),
            Err(error) => {
                self.queue_violation(format!("slot {slot} was not delivered: {error:?}"));
                Action::Undelivered(error)
            }
        };
        if !self.takes_commands() {
            return;
        }
        let delay = match command.action {
            Action::Hold => None,
            Action::Delay(delay) => Some(delay),
            _ => Some(self.config.command_time),
        };
        if let Some(delay) = delay {
            self.timers.set(Timer::Command(slot), self.now + nanos(delay));
        }
        self.command_queue.slots[usize::from(slot)] = Some(command);
    }

    /// Reads the input, and checks the output's chain before firmware does anything.
    fn read_input(&mut self, command: &mut Pending) -> Result<(), DeliveryError> {
        if command.entry.r#type() != PCI_TRANSPORT {
            return Err(DeliveryError::DescriptorType);
        }
        if command.checksum == CHECK_INPUT && xor(command.entry.as_ref()) != 0xff {
            return Err(DeliveryError::Signature);
        }
        let mut input = command.entry.command_input_inline_data().to_vec();
        self.walk_chain(command, Direction::Input, |_, _, block| {
            input.extend_from_slice(block.mailbox_data());
            Ok(())
        })?;
        input.truncate(command.entry.input_length() as usize);
        command.input = input;
        self.walk_chain(command, Direction::Output, |_, _, _| Ok(()))
    }

    /// Checks each block of a chain and hands it to `visit` with its address.
    fn walk_chain(
        &mut self,
        command: &Pending,
        direction: Direction,
        mut visit: impl FnMut(&mut Self, u64, &mut cmd_if_box) -> Result<(), DmaFault>,
    ) -> Result<(), DeliveryError> {
        let entry = &command.entry;
        let (length, first, bad_length, misaligned) = match direction {
            Direction::Input => (
                entry.input_length() as usize,
                MLX5_BYTE_OFF!(cmd_queue_entry, input_mailbox_pointer_63_32),
                DeliveryError::InputLength,
                DeliveryError::InputAlignment,
            ),
            Direction::Output => (
                entry.output_length() as usize,
                MLX5_BYTE_OFF!(cmd_queue_entry, output_mailbox_pointer_63_32),
                DeliveryError::OutputLength,
                DeliveryError::OutputAlignment,
            ),
        };
        if !(MIN_MAILBOX..=MAX_MAILBOX).contains(&length) {
            return Err(bad_length);
        }
        let mut address = pointer(entry.as_ref(), first);
        let mut block = cmd_if_box::new();
        for number in 0..length.saturating_sub(INLINE_BYTES).div_ceil(BLOCK_PAYLOAD) {
            if address == 0 {
                return Err(bad_length);
            }
            // The descriptor's pointers have one bit more than a block's.
            let alignment = if number == 0 { BLOCK_ALIGNMENT / 2 } else { BLOCK_ALIGNMENT };
            if !address.is_multiple_of(alignment) {
                return Err(misaligned);
            }
            self.dma.read("a mailbox block", address, block.as_mut())?;
            if command.checksum == CHECK_INPUT
                && (xor(control_bytes(&block)) != 0xff
                    || direction == Direction::Input && xor(block.as_ref()) != 0xff)
            {
                return Err(DeliveryError::Signature);
            }
            if block.token() != entry.token() {
                return Err(DeliveryError::Token);
            }
            if block.block_number() as usize != number {
                return Err(DeliveryError::BlockNumber);
            }
            visit(self, address, &mut block)?;
            address = pointer(block.as_ref(), MLX5_BYTE_OFF!(cmd_if_box, next_pointer_63_32));
        }
        Ok(())
    }

    /// Runs the command in `slot` and hands the slot back.
    pub(crate) fn complete_command(&mut self, slot: u8) {
        let working = self.takes_commands();
        let place = &mut self.command_queue.slots[usize::from(slot)];
        let Some(mut command) = place.take_if(|_| working) else { return };
        let had_events = self.objects.eqs.is_subscribed(EventType::COMMAND_COMPLETION);
        let status = match command.action {
            Action::Undelivered(error) => error as u8,
            _ => self.run_pending(slot, &mut command).map_or_else(|error| error as u8, |()| 0),
        };
        let has_events = self.objects.eqs.is_subscribed(EventType::COMMAND_COMPLETION);
        if has_events && !had_events && self.command_queue.slots.iter().any(Option::is_some) {
            self.queue_violation("the command EQ was created with other commands in flight".into());
        }

        let mut entry = command.entry;
        match command.action {
            Action::LoseReply => return,
            Action::BadToken => entry.set_token(!entry.token()),
            _ => {}
        }
        entry.as_mut()[cmd_queue_entry::BYTES - 1] = status << 1;
        if command.checksum & SIGN_OUTPUT != 0 {
            entry.set_signature(entry.signature() ^ !xor(entry.as_ref()));
        }
        if command.action == Action::BadSignature {
            entry.set_signature(!entry.signature());
        }
        let (body, owner) = entry.as_ref().split_at(cmd_queue_entry::BYTES - 1);
        let (what, address) = ("a command descriptor", command.entry_address);
        let written = (self.dma.write(what, address, body))
            .and_then(|()| self.dma.write(what, address + body.len() as u64, owner));
        let announced = had_events && command.action != Action::LoseEvent;
        if written.is_ok() && announced && !self.hooks.loses_completion_event() {
            self.raise_event(EventType::COMMAND_COMPLETION, 0, |data| {
                data.cmd_inter_comp_event_mut().set_command_completion_vector(1 << slot);
            });
        }
    }

    fn run_pending(&mut self, slot: u8, command: &mut Pending) -> Result<(), DeliveryError> {
        let mut output = vec![0; command.entry.output_length() as usize];
        self.answer(
            Some((slot, command.entry.token())),
            &command.action,
            &command.input,
            &mut output,
        );
        let (inline, rest) = output.split_at(output.len().min(INLINE_BYTES));
        command.entry.command_output_inline_data_mut()[..inline.len()].copy_from_slice(inline);

        let mut payloads = rest.chunks(BLOCK_PAYLOAD);
        let sign = command.checksum & SIGN_OUTPUT != 0;
        let written = self.walk_chain(command, Direction::Output, |card, address, block| {
            let payload = payloads.next().unwrap_or_default();
            if !sign {
                return card.dma.write("a mailbox block", address, payload);
            }
            block.mailbox_data_mut()[..payload.len()].copy_from_slice(payload);
            sign_block(block);
            card.dma.write("a mailbox block", address, block.as_ref())
        });
        written.inspect_err(|error| {
            self.queue_violation(format!(
                "the mailbox of slot {slot} changed in flight: {error:?}"
            ));
        })
    }
}
