//! The card's counters, read without waiting for firmware.

use core::task::{Poll, ready};

use mlx5_core::heap::Boxed;
use mlx5_core::host::HostBox;
use mlx5_core::port::LOCAL_PORT;
use mlx5_core::{Device, Error, MLX5_CAP_GEN, Pending, Platform, RegisterAccess, Result};
use mlx5_ifc::*;
use zerocopy::{FromZeros, IntoBytes};

use crate::Ethernet;
use crate::qos::PRIORITIES;

/// Frames and their bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromZeros)]
#[allow(missing_docs)]
pub struct Count {
    pub frames: u64,
    pub bytes: u64,
}

/// One direction of the physical port, which all its functions and RDMA share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromZeros)]
pub struct PortDirection {
    /// Good frames. Their bytes include each frame's 4-byte checksum.
    pub wire: Count,
    /// Global pause frames.
    pub pauses: u64,
    /// Good frames that the port dropped, as for want of buffer space.
    pub discards: u64,
    /// Bad frames.
    pub errors: u64,
}

/// The traffic of one priority on the physical port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromZeros)]
#[allow(missing_docs)]
pub struct PriorityCounters {
    pub received: Count,
    pub sent: Count,
    pub pauses_received: u64,
    pub pauses_sent: u64,
    pub receive_discards: u64,
}

/// One direction of this function's Ethernet traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromZeros)]
#[allow(missing_docs)]
pub struct FunctionDirection {
    pub unicast: Count,
    pub multicast: Count,
    pub broadcast: Count,
}

/// What the card has counted. A group that it refuses to this function stays zero.
#[derive(Clone, Debug, Default, PartialEq, Eq, FromZeros)]
pub struct Counters {
    /// What came in from the wire.
    pub port_received: PortDirection,
    /// What went out on it.
    pub port_sent: PortDirection,
    /// Received frames with a wrong checksum.
    pub checksum_errors: u64,
    /// Received frames that exceeded the MTU.
    pub too_long: u64,
    /// The port's traffic by priority.
    pub priorities: [PriorityCounters; PRIORITIES],
    /// What reached this function.
    pub received: FunctionDirection,
    /// What it sent.
    pub sent: FunctionDirection,
    /// Frames that found their receive queue empty. It wraps at 32 bits, and cards before
    /// ConnectX-5 may leave it at zero.
    pub out_of_buffer: u32,
}

/// The commands of one reading, in order.
#[derive(Clone, Copy)]
enum Group {
    Ieee8023,
    Rfc2863,
    Priority(u8),
    Function,
    Queues,
}

const REGISTER_BYTES: usize = access_register_out::BYTES + ppcnt_reg::BYTES;

impl Group {
    fn next(self) -> Option<Self> {
        Some(match self {
            Self::Ieee8023 => Self::Rfc2863,
            Self::Rfc2863 => Self::Priority(0),
            Self::Priority(priority @ 0..7) => Self::Priority(priority.wrapping_add(1)),
            Self::Priority(_) => Self::Function,
            Self::Function => Self::Queues,
            Self::Queues => return None,
        })
    }

    fn reply_bytes(self) -> usize {
        match self {
            Self::Function => query_vport_counter_out::BYTES,
            Self::Queues => query_q_counter_out::BYTES,
            _ => REGISTER_BYTES,
        }
    }
}

/// Reads [`Counters`] in the background of a packet loop, one command at a time.
pub struct CounterReader<P: Platform> {
    device: Device<P>,
    counter_set: Option<u8>,
    group: Group,
    pending: Option<Pending<P>>,
    mailbox: HostBox<P, [u8; query_vport_counter_out::BYTES]>,
    counters: HostBox<P, Counters>,
}

impl<P: Platform> Ethernet<P> {
    /// Makes a reader of the card's counters.
    pub fn counter_reader(&self) -> Result<CounterReader<P>> {
        let device = self.device();
        Ok(CounterReader {
            device: device.clone(),
            counter_set: self.common.counter_set,
            group: Group::Ieee8023,
            pending: None,
            mailbox: Boxed::zeroed(device.allocator())?,
            counters: Boxed::zeroed(device.allocator())?,
        })
    }
}

impl<P: Platform> CounterReader<P> {
    /// Takes a reading as far as it goes without waiting. After one is ready, the next call starts
    /// another. Never sleeps or allocates.
    pub fn poll(&mut self) -> Poll<Result<&Counters>> {
        loop {
            let outcome = match ready!(self.read_group()) {
                Err(Error::Refused(_)) => Ok(()),
                outcome => outcome,
            };
            let next = self.group.next().filter(|_| outcome.is_ok());
            self.group = next.unwrap_or(Group::Ieee8023);
            if next.is_none() {
                return Poll::Ready(outcome.map(|()| &*self.counters));
            }
        }
    }

    /// Finishes a reading. May sleep.
    pub fn read(&mut self) -> Result<&Counters> {
        while self.poll()?.is_pending() {
            match &mut self.pending {
                Some(pending) => self.device.wait_for(pending),
                // No slot is free. A command waits for one, and gives up if the queue is stuck.
                None => _ = mlx5_core::Commands::call(&self.device, &nop_in::request())?,
            }
        }
        Ok(&self.counters)
    }

    fn read_group(&mut self) -> Poll<Result<()>> {
        if self.pending.is_none() {
            self.pending = match self.submit() {
                Err(Error::Busy) => return Poll::Pending,
                submitted => submitted?,
            };
        }
        let Some(pending) = &mut self.pending else { return Poll::Ready(Ok(())) };
        let reply = self.mailbox.get_mut(..self.group.reply_bytes()).unwrap_or_default();
        let outcome = ready!(pending.poll(reply));
        self.pending = None;
        Poll::Ready(outcome.and_then(|()| self.counters.take_in(self.group, reply)))
    }

    /// `None` if the card has no such group.
    #[inline(never)]
    fn submit(&mut self) -> Result<Option<Pending<P>>> {
        let submit = |input: &[u8]| self.device.submit(input, self.group.reply_bytes()).map(Some);
        let (number, priority) = match (self.group, self.counter_set) {
            (Group::Ieee8023, _) => (0, 0),
            (Group::Rfc2863, _) => (1, 0),
            (Group::Priority(priority), _) => (0x10, priority),
            (Group::Function, _) if MLX5_CAP_GEN!(self.device, vport_counters) => {
                return submit(query_vport_counter_in::request().as_bytes());
            }
            (Group::Queues, Some(set)) => {
                let mut request = query_q_counter_in::request();
                request.set_counter_set_id(set);
                return submit(request.as_bytes());
            }
            (Group::Function | Group::Queues, _) => return Ok(None),
        };
        let input = self.mailbox.get_mut(..REGISTER_BYTES).unwrap_or_default();
        input.fill(0);
        *access_register_in::view_mut(input)? = RegisterAccess::Read.header(RegisterId::PPCNT);
        let register = input.get_mut(access_register_in::BYTES..).unwrap_or_default();
        let register = ppcnt_reg::view_mut(register)?;
        register.set_local_port(LOCAL_PORT);
        register.set_grp(number)?;
        register.set_prio_tc(priority)?;
        submit(input)
    }
}

/// The port's counters are pairs of words, of which this takes the offset of the first.
macro_rules! wide {
    ($group:ident, $layout:ty, $high:ident) => {{
        let bytes = $group.get(MLX5_BYTE_OFF!($layout, $high)..).and_then(<[u8]>::first_chunk);
        bytes.map_or(0, |bytes| u64::from_be_bytes(*bytes))
    }};
}

impl Counters {
    #[inline(never)]
    fn take_in(&mut self, group: Group, reply: &[u8]) -> Result<()> {
        const SET: usize = access_register_out::BYTES + MLX5_BYTE_OFF!(ppcnt_reg, counter_set);
        let set = reply.get(SET..).unwrap_or_default();
        let (received, sent) = (&mut self.port_received, &mut self.port_sent);
        match group {
            Group::Ieee8023 => {
                type L = eth_802_3_cntrs_grp_data_layout;
                received.wire.frames = wide!(set, L, a_frames_received_ok_high);
                received.wire.bytes = wide!(set, L, a_octets_received_ok_high);
                received.pauses = wide!(set, L, a_pause_mac_ctrl_frames_received_high);
                sent.wire.frames = wide!(set, L, a_frames_transmitted_ok_high);
                sent.wire.bytes = wide!(set, L, a_octets_transmitted_ok_high);
                sent.pauses = wide!(set, L, a_pause_mac_ctrl_frames_transmitted_high);
                self.checksum_errors = wide!(set, L, a_frame_check_sequence_errors_high);
                self.too_long = wide!(set, L, a_frame_too_long_errors_high);
            }
            Group::Rfc2863 => {
                type L = eth_2863_cntrs_grp_data_layout;
                received.discards = wide!(set, L, if_in_discards_high);
                received.errors = wide!(set, L, if_in_errors_high);
                sent.discards = wide!(set, L, if_out_discards_high);
                sent.errors = wide!(set, L, if_out_errors_high);
            }
            Group::Priority(priority) => {
                type L = eth_per_prio_grp_data_layout;
                let Some(counters) = self.priorities.get_mut(usize::from(priority)) else {
                    return Ok(());
                };
                counters.received.frames = wide!(set, L, rx_frames_high);
                counters.received.bytes = wide!(set, L, rx_octets_high);
                counters.sent.frames = wide!(set, L, tx_frames_high);
                counters.sent.bytes = wide!(set, L, tx_octets_high);
                counters.pauses_received = wide!(set, L, rx_pause_high);
                counters.pauses_sent = wide!(set, L, tx_pause_high);
                counters.receive_discards = wide!(set, L, rx_discards_high);
            }
            Group::Function => {
                let reply = query_vport_counter_out::view(reply)?;
                let count = |counter: &traffic_counter| Count {
                    frames: counter.packets(),
                    bytes: counter.octets(),
                };
                self.received = FunctionDirection {
                    unicast: count(reply.received_eth_unicast()),
                    multicast: count(reply.received_eth_multicast()),
                    broadcast: count(reply.received_eth_broadcast()),
                };
                self.sent = FunctionDirection {
                    unicast: count(reply.transmitted_eth_unicast()),
                    multicast: count(reply.transmitted_eth_multicast()),
                    broadcast: count(reply.transmitted_eth_broadcast()),
                };
            }
            Group::Queues => self.out_of_buffer = query_q_counter_out::view(reply)?.out_of_buffer(),
        }
        Ok(())
    }
}
