//! What can go wrong, and the errno that each failure becomes at a C boundary.

use core::fmt;

use mlx5_ifc::{Opcode, RegisterId, Status};

use crate::Symptom;

/// The result of a driver call.
pub type Result<T, E = Error> = core::result::Result<T, E>;

/// Why a driver call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Firmware ran the command and refused it.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The command queue did not hand the command to firmware.
    #[error("{command} was not delivered: {status}")]
    Undelivered {
        /// The command.
        command: Opcode,
        /// The queue's reason.
        status: Delivery,
    },
    /// The command did not complete in time. It may still take effect.
    #[error("{0} timed out")]
    Timeout(Opcode),
    /// The reply's token or signature is wrong. The command may have taken effect.
    #[error("the reply to {0} has a wrong token or signature")]
    Corrupt(Opcode),
    /// Every command slot is in use; nothing was sent.
    #[error("no command slot is free")]
    Busy,
    /// The card stopped making progress at this step.
    #[error("the card stalled while {0}")]
    Stalled(&'static str),
    /// The card reads as all ones.
    #[error("the card does not answer on the PCI bus")]
    Gone,
    /// The card takes no more commands until it has been [reopened](crate::Device::reopen).
    #[error("the card has failed: {0}")]
    Failed(Symptom),
    /// The device has been closed.
    #[error("the device is closed")]
    Closed,
    /// The card reported something that cannot be right, or that this driver does not speak.
    #[error("the card reports an unusable {what}: {value:#x}")]
    Unusable {
        /// What it reported.
        what: &'static str,
        /// The value.
        value: u64,
    },
    /// The card lacks this feature.
    #[error("the card does not support {0}")]
    Unsupported(&'static str),
    /// A number is outside its limits.
    #[error("{what} must be {min} to {max}, not {value}")]
    OutOfRange {
        /// What the number stands for.
        what: &'static str,
        /// The refused value.
        value: u64,
        /// The least value allowed.
        min: u32,
        /// The greatest value allowed.
        max: u32,
    },
    /// The request breaks this rule.
    #[error("{0}")]
    Invalid(&'static str),
    /// This table or queue has no room.
    #[error("the {0} is full")]
    Full(&'static str),
    /// A value does not fit its field, or a buffer its layout.
    #[error(transparent)]
    Field(#[from] mlx5_ifc::Error),
    /// The host had no memory, or could not map it.
    #[error("out of memory")]
    OutOfMemory,
    /// A backend or a callback failed for a reason of its own: the host's positive error number.
    #[error("the host failed with error {0}")]
    Backend(i32),
}

/// Firmware's answer to a command that it refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// The command.
    pub command: Opcode,
    /// Its variant.
    pub op_mod: u16,
    /// The register, if the command was ACCESS_REG.
    pub register: Option<RegisterId>,
    /// The kind of refusal.
    pub status: Status,
    /// Where firmware refused. It differs between releases: print it, never branch on it.
    pub syndrome: u32,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} op_mod({:#x})", self.command, self.op_mod)?;
        if let Some(register) = self.register {
            write!(f, " on {register}")?;
        }
        write!(f, " failed, status {}, syndrome ({:#x})", self.status, self.syndrome)
    }
}

impl core::error::Error for Refusal {}

/// The command queue's own status, which is apart from firmware's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delivery(pub u8);

impl fmt::Display for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = match self.0 {
            0x0 => "delivered",
            0x1 => "bad signature",
            0x2 => "bad token",
            0x3 => "bad block number",
            0x4 => "unaligned output pointer",
            0x5 => "unaligned input pointer",
            0x6 => "internal error",
            0x7 => "bad input length",
            0x8 => "bad output length",
            0x9 => "reserved bits set",
            0x10 => "bad descriptor type",
            _ => "unknown status",
        };
        write!(f, "{meaning}({:#x})", self.0)
    }
}

impl Error {
    /// Gives `value` back if it is `min` to `max`, or else an error that names it.
    pub fn check_range<T: Copy + Into<u64>>(
        what: &'static str,
        value: T,
        min: u32,
        max: u32,
    ) -> Result<T> {
        if (min.into()..=max.into()).contains(&value.into()) {
            Ok(value)
        } else {
            Err(Self::OutOfRange { what, value: value.into(), min, max })
        }
    }

    /// Firmware's status, if this is a refusal.
    pub fn status(&self) -> Option<Status> {
        match self {
            Self::Refused(refusal) => Some(refusal.status),
            _ => None,
        }
    }

    /// Whether this refusal can mean that firmware lacks the command or register. Releases differ in
    /// how they say so, but none that is only busy or short of something lacks it.
    pub fn is_absence(&self) -> bool {
        self.status().is_some_and(|status| {
            !matches!(status, Status::RESOURCE_BUSY | Status::NOT_READY | Status::NO_RESOURCES)
        })
    }

    /// Whether the card is lost until it has been [reopened](crate::Device::reopen).
    pub fn is_fatal(&self) -> bool {
        matches!(self, Self::Failed(_) | Self::Gone)
    }

    /// Whether the command may have taken effect, or may yet, although it failed.
    pub fn outcome_is_unknown(&self) -> bool {
        matches!(
            self,
            Self::Timeout(_)
                | Self::Corrupt(_)
                | Self::Undelivered { .. }
                | Self::Gone
                | Self::Failed(_)
                | Self::Backend(_)
        )
    }

    /// The errno that stands for this error. Statuses map as they do in Linux.
    pub fn errno(&self) -> Errno {
        match self {
            Self::Refused(refusal) => match refusal.status {
                Status::BAD_OP
                | Status::BAD_PARAM
                | Status::BAD_RESOURCE
                | Status::BAD_RESOURCE_STATE
                | Status::BAD_INDEX
                | Status::BAD_QP_STATE
                | Status::BAD_PACKET
                | Status::BAD_CQ_SIZE => Errno::EINVAL,
                Status::RESOURCE_BUSY => Errno::EBUSY,
                Status::NOT_READY | Status::NO_RESOURCES => Errno::EAGAIN,
                Status::EXCEEDS_LIMIT => Errno::ENOMEM,
                _ => Errno::EIO,
            },
            Self::Undelivered { .. }
            | Self::Corrupt(_)
            | Self::Unusable { .. }
            | Self::Failed(_)
            | Self::Backend(_) => Errno::EIO,
            Self::Timeout(_) | Self::Stalled(_) => Errno::ETIMEDOUT,
            Self::Busy => Errno::EBUSY,
            Self::Gone | Self::Closed => Errno::ENODEV,
            Self::Unsupported(_) => Errno::EOPNOTSUPP,
            Self::OutOfRange { .. } | Self::Field(mlx5_ifc::Error::TooWide { .. }) => Errno::ERANGE,
            Self::Invalid(_) | Self::Field(_) => Errno::EINVAL,
            Self::Full(_) => Errno::ENOSPC,
            Self::OutOfMemory => Errno::ENOMEM,
        }
    }
}

macro_rules! errnos {
    ($($name:ident = $linux:literal, $freebsd:literal;)*) => {
        /// An errno by name, since the numbers differ between systems.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(missing_docs)]
        pub enum Errno {
            $($name),*
        }

        impl Errno {
            /// The positive number on Linux (all architectures but Alpha, MIPS, PA-RISC and SPARC).
            pub const fn linux(self) -> i32 {
                match self { $(Self::$name => $linux),* }
            }

            /// The positive number on FreeBSD.
            pub const fn freebsd(self) -> i32 {
                match self { $(Self::$name => $freebsd),* }
            }
        }
    };
}

errnos! {
    ENOENT = 2, 2;
    EIO = 5, 5;
    EAGAIN = 11, 35;
    ENOMEM = 12, 12;
    EBUSY = 16, 16;
    ENODEV = 19, 19;
    EINVAL = 22, 22;
    ENOSPC = 28, 28;
    ERANGE = 34, 34;
    EOPNOTSUPP = 95, 45;
    ETIMEDOUT = 110, 60;
}
