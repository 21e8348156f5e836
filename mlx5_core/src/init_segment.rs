//! The registers at the start of the BAR.

use core::fmt;
use core::time::Duration;

use mlx5_ifc::{MLX5_BYTE_OFF, initial_seg};

use crate::bus::{BarPage, Bus};
use crate::health::{Mode, Readings};
use crate::platform::{PAGE_SIZE, pause};
use crate::{Error, HealthReport, Platform, Result};

const VERSION: usize = MLX5_BYTE_OFF!(initial_seg, fw_rev_minor);
const INTERFACE: usize = MLX5_BYTE_OFF!(initial_seg, cmd_interface_rev);
const QUEUE_HIGH: usize = MLX5_BYTE_OFF!(initial_seg, cmdq_phy_addr_63_32);
const QUEUE_LOW: usize = MLX5_BYTE_OFF!(initial_seg, cmdq_phy_addr_31_12);
const DOORBELL: usize = MLX5_BYTE_OFF!(initial_seg, command_doorbell_vector);
const INITIALIZING: usize = MLX5_BYTE_OFF!(initial_seg, initializing);
const HEALTH: usize = MLX5_BYTE_OFF!(initial_seg, health_buffer);
const EXIT_POINTER: usize = MLX5_BYTE_OFF!(initial_seg, health_buffer.assert_existptr);
const RETURN_ADDRESS: usize = MLX5_BYTE_OFF!(initial_seg, health_buffer.assert_callra);
const SEVERITY: usize = MLX5_BYTE_OFF!(initial_seg, health_buffer.rfr);
const SYNDROME: usize = MLX5_BYTE_OFF!(initial_seg, health_buffer.irisc_index);
/// In the second page.
const COUNTER: usize = MLX5_BYTE_OFF!(initial_seg, health_syndrome) - PAGE_SIZE;
// Newer firmware states its own timeouts in these two words.
const COMMAND_TIMEOUT: usize = 0xff8;
const QUEUE_TIMEOUT: usize = 0xffc;

/// The only revision of the command interface that cards speak.
const INTERFACE_REVISION: u32 = 5;

/// Bits of the words at `SEVERITY` and `INITIALIZING`.
const WANTS_RESET: u32 = 1 << 31;
const NEEDS_POWER_CYCLE: u32 = 1 << 30;
const CAN_RESET_FIRMWARE: u32 = 1 << 30;
const EMBEDDED_CPU: u32 = 1 << 23;
/// The interface mode in the word at `QUEUE_LOW`, and two of its values.
const MODE: u32 = 7 << 8;
const DISABLED: u32 = 1 << 8;
const RESETTING: u32 = 7 << 8;
/// How long a reset of firmware may take, as in Linux: this driver's own, and another function's,
/// which may be saving a crash dump first.
const OWN_RESET: Duration = Duration::from_secs(2);
const OTHER_RESET: Duration = Duration::from_secs(60);

/// A firmware release. It prints as `14.12.1220`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FirmwareVersion {
    /// The card family.
    pub major: u16,
    /// The release.
    pub minor: u16,
    /// The build.
    pub subminor: u16,
}

impl fmt::Display for FirmwareVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.subminor)
    }
}

/// The shape of the command queue that the card wants.
pub(crate) struct QueueShape {
    pub slots: usize,
    pub stride: usize,
}

/// How long firmware may take.
pub(crate) struct Timeouts {
    pub command: Duration,
    pub queue_start: Duration,
}

pub(crate) struct InitSegment<P: Platform>(BarPage<P>, BarPage<P>);

impl<P: Platform> InitSegment<P> {
    pub fn new(bus: &Bus<P>) -> Result<Self> {
        Ok(Self(bus.page(0)?, bus.page(PAGE_SIZE as u64)?))
    }

    pub fn firmware_version(&self) -> FirmwareVersion {
        let version = self.0.read32::<VERSION>();
        let subminor = self.0.read32::<INTERFACE>() as u16;
        FirmwareVersion { major: version as u16, minor: (version >> 16) as u16, subminor }
    }

    /// A dead link reads as all ones, which would otherwise pass for "initializing".
    pub fn is_gone(&self) -> bool {
        self.0.read32::<VERSION>() == u32::MAX
    }

    /// The health registers, unless the card is gone.
    pub fn readings(&self) -> Option<Readings> {
        let word = self.0.read32::<SYNDROME>();
        let syndrome = (word >> 16) as u8;
        let readings = Readings {
            mode: self.mode(),
            syndrome,
            detail: word as u16,
            wants_reset: syndrome != 0 && self.0.read32::<SEVERITY>() & WANTS_RESET != 0,
            counter: self.1.read32::<COUNTER>(),
        };
        // Last, so that a link that dies meanwhile passes for neither a syndrome nor a reset.
        (!self.is_gone()).then_some(readings)
    }

    pub fn health_report(&self) -> HealthReport {
        macro_rules! words {
            ($($index:literal)*) => { [$(self.0.read32::<{ HEALTH | $index << 2 }>()),*] };
        }
        HealthReport {
            variables: words!(0 1 2 3 4 5),
            exit_pointer: self.0.read32::<EXIT_POINTER>(),
            return_address: self.0.read32::<RETURN_ADDRESS>(),
            processor: (self.0.read32::<SYNDROME>() >> 24) as u8,
            needs_power_cycle: self.0.read32::<SEVERITY>() & NEEDS_POWER_CYCLE != 0,
        }
    }

    fn mode(&self) -> Mode {
        match self.0.read32::<QUEUE_LOW>() & MODE {
            DISABLED => Mode::Disabled,
            RESETTING => Mode::Resetting,
            _ => Mode::Driven,
        }
    }

    /// Stops the card by force, and returns whether it then reaches no memory. May sleep.
    ///
    /// Firmware is reset only if it asks for that: the reset takes every function of the card down,
    /// and has left a healthy ConnectX-5 hanging. The host's reset follows in any case, since that
    /// also restores the function's PCI configuration.
    #[cold]
    pub fn reset(&self) -> bool {
        let Some(readings) = self.readings() else {
            // A function that has only lost its BAR still does DMA, and can be reset. One that
            // cannot is behind a dead link, which has reset it.
            self.0.platform().reset();
            return true;
        };
        let can_reset = self.0.read32::<INITIALIZING>() & CAN_RESET_FIRMWARE != 0;
        let patience = match readings.mode {
            Mode::Resetting => OTHER_RESET,
            Mode::Driven if readings.wants_reset && can_reset => {
                self.0.write32::<QUEUE_LOW>(self.0.read32::<QUEUE_LOW>() & !0xfff | RESETTING);
                OWN_RESET
            }
            _ => Duration::ZERO,
        };
        let platform = self.0.platform();
        let deadline = crate::time::sum(platform.now(), patience);
        while self.mode() != Mode::Disabled && platform.now() < deadline {
            pause(platform, Duration::from_millis(20));
        }
        platform.reset() || self.mode() == Mode::Disabled || self.is_gone()
    }

    pub fn wait_until_ready(&self, timeout: Duration) -> Result<()> {
        let platform = self.0.platform();
        let deadline = crate::time::sum(platform.now(), timeout);
        while self.0.read32::<INITIALIZING>() >> 31 == 1 {
            if self.is_gone() {
                return Err(Error::Gone);
            }
            if platform.now() >= deadline {
                return Err(Error::Stalled("initializing"));
            }
            pause(platform, Duration::from_millis(2));
        }
        Ok(())
    }

    pub fn queue_shape(&self) -> Result<QueueShape> {
        let revision = self.0.read32::<INTERFACE>() >> 16;
        if revision != INTERFACE_REVISION {
            return Err(Error::Unusable {
                what: "command interface revision",
                value: revision.into(),
            });
        }
        // There our commands would name the host's function, and not this one.
        if self.0.read32::<INITIALIZING>() & EMBEDDED_CPU != 0 {
            return Err(Error::Unsupported("this driver on a BlueField's own processor"));
        }
        let sizes = self.0.read32::<QUEUE_LOW>() as u8;
        match (sizes >> 4, sizes & 0xf) {
            // The queue has to fit one page, and one slot is kept for page commands.
            (log_slots @ 1..=5, log_stride @ 6..) if log_slots.wrapping_add(log_stride) <= 12 => {
                Ok(QueueShape { slots: 1 << log_slots, stride: 1 << log_stride })
            }
            _ => Err(Error::Unusable { what: "command queue size", value: sizes.into() }),
        }
    }

    /// Firmware's own timeouts, or else the ones that Linux uses.
    pub fn timeouts(&self) -> Timeouts {
        match self.0.read32::<QUEUE_TIMEOUT>() {
            0 => Timeouts { command: Duration::from_secs(60), queue_start: Duration::from_secs(2) },
            word => Timeouts {
                command: decode_timeout(self.0.read32::<COMMAND_TIMEOUT>()),
                queue_start: decode_timeout(word),
            },
        }
    }

    /// The card acts on the low half, whose clear low bits also select the full driver interface.
    pub fn set_queue(&self, bus_address: u64) {
        self.0.write32::<QUEUE_HIGH>((bus_address >> 32) as u32);
        self.0.write32::<QUEUE_LOW>(bus_address as u32);
    }

    pub fn ring(&self, slots: u32) {
        self.0.write32::<DOORBELL>(slots);
    }
}

/// A count of milliseconds, seconds, minutes or hours. A card can shorten no wait to nothing, and
/// stretch none beyond the two hours that Linux allows firmware at most.
fn decode_timeout(word: u32) -> Duration {
    let unit: u64 = match word >> 29 & 3 {
        0 => 1,
        1 => 1000,
        2 => 60_000,
        _ => 3_600_000,
    };
    Duration::from_millis(unit.saturating_mul((word & 0xf_ffff).into()).clamp(1000, 7_200_000))
}
