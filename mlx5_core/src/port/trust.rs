//! A copy of the trust state and the DSCP map, for a packet loop that cannot ask the card.
//!
//! Every write of either register passes through the device, which then reads both back. So the
//! copy follows whichever code makes the change, and holds what the card has, not what was asked.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU8};
use core::time::Duration;

use mlx5_ifc::{Layout, Opcode, RegisterId, access_register_in, qpdpm_reg, qpts_reg};

use super::LOCAL_PORT;
use crate::platform::pause;
use crate::sleep_lock::SleepLock;
use crate::{Commands, Device, Error, MLX5_CAP_QCAM_REG, Platform, Result};

/// The bits of QPTS's `trust_state`.
const PCP: u8 = 1;
const DSCP: u8 = 2;
/// The card may have another state than the copy: a write is under way, or was not read back.
const UNSETTLED: u8 = 0x80;
/// How long the frames that were built for the old state have to leave before it changes.
const GRACE: Duration = Duration::from_millis(1);

pub(crate) struct TrustCopy {
    state: AtomicU8,
    priorities: [AtomicU8; 64],
    watched: AtomicBool,
    /// Held from a write until it has been read back.
    writing: SleepLock<()>,
}

impl TrustCopy {
    pub fn new() -> Self {
        Self {
            state: AtomicU8::new(PCP),
            priorities: [const { AtomicU8::new(0) }; 64],
            watched: AtomicBool::new(false),
            writing: SleepLock::new(()),
        }
    }
}

/// The Ethernet driver's view of how the port classifies frames. A device has one at a time.
pub struct TrustWatch<P: Platform> {
    device: Device<P>,
}

impl<P: Platform> TrustWatch<P> {
    /// Reads the registers, and follows them from now on. May sleep.
    pub fn start(device: &Device<P>) -> Result<Self> {
        if device.trust_copy().watched.swap(true, AcqRel) {
            return Err(Error::Invalid("the device already has an Ethernet interface"));
        }
        let watch = Self { device: device.clone() };
        watch.refresh().map(|()| watch)
    }

    /// Picks up a change that did not wait for its reply on this device, such as one by firmware's
    /// DCBX agent or by another function of the port. May sleep.
    pub fn refresh(&self) -> Result<()> {
        let _turn = self.device.trust_copy().writing.lock(self.device.platform());
        self.device.read_trust()
    }

    /// Whether a VLAN tag's priority counts. Never sleeps.
    #[inline]
    pub fn trusts_pcp(&self) -> bool {
        self.device.trust_copy().state.load(Acquire) & PCP != 0
    }

    /// Whether the DSCP counts. Never sleeps.
    #[inline]
    pub fn trusts_dscp(&self) -> bool {
        self.device.trust_copy().state.load(Acquire) & DSCP != 0
    }

    /// Whether the DSCP counts or may be about to. Never sleeps.
    #[inline]
    pub fn may_trust_dscp(&self) -> bool {
        self.device.trust_copy().state.load(Acquire) & (DSCP | UNSETTLED) != 0
    }

    /// The priority, 0 to 7, that the map gives the low six bits of `dscp`. Never sleeps.
    #[inline]
    pub fn priority_of_dscp(&self, dscp: u8) -> u8 {
        let entry = self.device.trust_copy().priorities.get(usize::from(dscp & 63));
        entry.map_or(0, |priority| priority.load(Relaxed) & 7)
    }
}

impl<P: Platform> Drop for TrustWatch<P> {
    fn drop(&mut self) {
        self.device.trust_copy().watched.store(false, Release);
    }
}

impl<P: Platform> Device<P> {
    /// Runs the command in `input` through `run`, and keeps the copy true if it changes trust.
    pub(crate) fn following_trust(
        &self,
        input: &[u8],
        run: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        const WRITE: u16 = 0;
        let written = access_register_in::view(input)
            .ok()
            .filter(|access| access.opcode() == Opcode::ACCESS_REG.0 && access.op_mod() == WRITE)
            .map(|access| RegisterId(access.register_id()));
        if !matches!(written, Some(RegisterId::QPTS | RegisterId::QPDPM)) {
            return run();
        }
        let copy = self.trust_copy();
        let _turn = copy.writing.lock(self.platform());
        if !copy.watched.load(Acquire) {
            return run();
        }
        copy.state.fetch_or(UNSETTLED, SeqCst);
        if written == Some(RegisterId::QPTS) {
            let deadline = self.bus().deadline(GRACE);
            while self.platform().now() < deadline {
                pause(self.platform(), GRACE);
            }
        }
        let outcome = run();
        if !outcome.is_err_and(|error| error.outcome_is_unknown()) {
            // The write stands either way. An unsettled copy is safe, and `refresh` mends it.
            let _ = self.read_trust();
        }
        outcome
    }

    #[inline(never)]
    fn read_trust(&self) -> Result<()> {
        let (copy, mut state) = (self.trust_copy(), PCP);
        if MLX5_CAP_QCAM_REG!(self, qpdpm) {
            let mut map = qpdpm_reg::new();
            map.set_local_port(LOCAL_PORT);
            self.read_register(&mut map)?;
            for (priority, entry) in copy.priorities.iter().zip(map.dscp()) {
                priority.store(entry.prio(), Relaxed);
            }
        }
        if MLX5_CAP_QCAM_REG!(self, qpts) {
            let mut register = qpts_reg::new();
            register.set_local_port(LOCAL_PORT);
            self.read_register(&mut register)?;
            state = register.trust_state();
        }
        copy.state.store(if state & DSCP == 0 { PCP } else { state }, Release);
        Ok(())
    }
}
