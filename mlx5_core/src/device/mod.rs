//! An open card.

#![allow(unsafe_code)]

mod events;
mod object;
mod pages;
mod recovery;
mod startup;

use core::mem;
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use core::time::Duration;

use mlx5_ifc::{Command, query_adapter_in};

pub use events::Attention;
use events::Events;
use object::Records;
pub use object::{Holdings, Object, RingPages};
use recovery::Heritage;
use startup::{Function, was_left_running};

use crate::backend::check_harmless;
use crate::bus::{BarPage, Bus};
use crate::command::{CommandQueue, Pending};
use crate::heap::{Boxed, Shared};
use crate::host::{HostBox, Locked};
use crate::port::{KeptQos, TrustCopy};
use crate::rate::RateTable;
use crate::sleep_lock::{SleepLock, Turn};
use crate::steering::FlowTable;
use crate::{Backend, Caps, Commands, Error, Firmware, FirmwareVersion, Platform, Result};

/// How the driver learns that a command has completed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Completions {
    /// It looks, with short pauses. The host needs no interrupt.
    #[default]
    Polled,
    /// It sleeps, and the host calls [`Device::interrupt`] when this MSI-X vector fires. The card
    /// has no legacy interrupts.
    Interrupt {
        /// The vector's index in the function's table.
        vector: u16,
    },
}

/// The choices that are made at bring-up.
#[derive(Clone, Debug)]
pub struct Config {
    /// Polled, or by interrupt.
    pub completions: Completions,
    /// Has both sides sign and check commands. Off, as in Linux.
    pub signatures: bool,
    /// Overrides the card's command timeout, which is 60 s unless it states another.
    pub command_timeout: Option<Duration>,
    /// The base-2 logarithm of the most QPs, cut to the card's limit. Firmware wants memory for
    /// each: the default of 17 costs 50 MiB on a ConnectX-4 Lx.
    pub log_max_qp: u8,
    /// The most 4 KiB pages that firmware may have. The default is 4 GiB.
    pub max_firmware_pages: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            completions: Completions::Polled,
            signatures: false,
            command_timeout: None,
            log_max_qp: 17,
            max_firmware_pages: 1 << 20,
        }
    }
}

/// A handle to a running card. Clones share it, and any thread may use one.
///
/// End with [`close`](Self::close). If the last handle is merely dropped, the card keeps running,
/// so the memory that it was lent is leaked rather than freed under it.
pub struct Device<P: Platform>(Shared<State<P>, P::Allocator>);

struct State<P: Platform> {
    queue: CommandQueue<P>,
    caps: Boxed<Caps, P::Allocator>,
    /// The doorbell page that all queues share: its number and its registers.
    doorbells: Option<(u32, BarPage<P>)>,
    function: SleepLock<HostBox<P, Function<P>>>,
    rates: SleepLock<RateTable<P>>,
    /// The flow table that received frames meet first. It is made for the first rule.
    root_table: SleepLock<Option<FlowTable<P>>>,
    trust: HostBox<P, TrustCopy>,
    firmware_pages: AtomicUsize,
    events: HostBox<P, Locked<P, Option<Events<P>>>>,
    orphans: Locked<P, Records<P>>,
    /// Held while orphans are ended, so that none is ended before another thread has ended its users.
    ending_orphans: SleepLock<()>,
    own: Locked<P, Records<P>>,
    heritage: HostBox<P, Locked<P, Heritage>>,
    closing: AtomicBool,
    reset_tried: AtomicBool,
    reopened: AtomicBool,
}

impl<P: Platform> Clone for Device<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// Handles are equal if they are to the same open card.
impl<P: Platform> PartialEq for Device<P> {
    fn eq(&self, other: &Self) -> bool {
        Shared::same(&self.0, &other.0)
    }
}

impl<P: Platform> Device<P> {
    /// Brings the card up. A failure undoes the steps before it. May sleep.
    ///
    /// A card that a boot ROM or another driver left running, or left failed, is taken over.
    pub fn open(platform: P, config: &Config) -> Result<Self> {
        Self::open_on(&Bus::new(platform)?, &Heritage::new(config))
    }

    fn open_on(bus: &Bus<P>, heritage: &Heritage) -> Result<Self> {
        match Self::try_open(bus, heritage) {
            // Undoing the first try has ended what the earlier driver left.
            Err(error) if was_left_running(&error) => Self::try_open(bus, heritage),
            outcome => outcome,
        }
    }

    #[inline(never)]
    fn try_open(bus: &Bus<P>, heritage: &Heritage) -> Result<Self> {
        let config = &heritage.config;
        let mut device = Self::allocate(CommandQueue::start(bus, config)?, heritage)?;
        match device.start(config) {
            Ok(()) => Ok(device),
            Err(error) => {
                // The first failure is the one that explains what happened.
                let _ = device.close();
                Err(error)
            }
        }
    }

    #[inline(never)]
    fn allocate(queue: CommandQueue<P>, heritage: &Heritage) -> Result<Self> {
        let allocator = queue.bus().allocator();
        let function = Function::new(&queue, &heritage.config)?;
        let state = State {
            rates: SleepLock::new(RateTable::new(allocator.clone())),
            root_table: SleepLock::new(None),
            trust: Boxed::new(TrustCopy::new(), allocator.clone())?,
            queue,
            caps: Boxed::zeroed(allocator.clone())?,
            doorbells: None,
            function: SleepLock::new(function),
            firmware_pages: AtomicUsize::new(0),
            events: Events::room(allocator.clone())?,
            orphans: Locked::<P, _>::default(),
            ending_orphans: SleepLock::new(()),
            own: Locked::<P, _>::default(),
            heritage: heritage.share::<P>(allocator.clone())?,
            closing: AtomicBool::new(false),
            reset_tried: AtomicBool::new(false),
            reopened: AtomicBool::new(false),
        };
        Shared::new(state, allocator).map(Self)
    }

    #[inline(never)]
    fn start(&mut self, config: &Config) -> Result<()> {
        let state = Shared::get_mut(&mut self.0).ok_or(Error::Busy)?;
        let function = state.function.get_mut();
        function.start(&state.queue, config, &mut state.caps)?;
        *state.firmware_pages.get_mut() = function.pages.lent();

        let (object, registers) = self.allocate_doorbells()?.into_parts();
        let doorbells = (object.number(), registers);
        self.keep_until_close(object);
        Shared::get_mut(&mut self.0).ok_or(Error::Busy)?.doorbells = Some(doorbells);
        self.start_events(config.completions)
    }

    /// Shuts the card down and frees all that it was lent. Objects that are still in use end with
    /// it: their calls fail, and their memory goes when they do. May sleep.
    ///
    /// A card that does not shut down is [reset](Platform::reset), and the first failure is
    /// returned. If the host cannot reset it, its memory stays allocated, and `close` may be
    /// called again. One that has failed and [stopped](Self::is_stopped) before closes at once.
    pub fn close(&self) -> Result<()> {
        if self.0.closing.swap(true, Ordering::Acquire) {
            return Err(Error::Closed);
        }
        let (queue, was_stopped) = (&self.0.queue, self.is_stopped());
        drop(self.root_table().take());
        queue.set_has_events(false);
        self.unpin_all();
        let outcome = self.end_orphans();

        let mut function = self.0.function.lock(self.platform());
        let stopped = function.stop(queue).and_then(|()| queue.check_idle());
        match stopped {
            Ok(()) => self.release(&mut function),
            Err(_) => _ = self.halt(&mut function),
        }
        self.0.firmware_pages.store(function.pages.lent(), Ordering::Relaxed);
        self.0.closing.store(queue.is_stopped(), Ordering::Release);
        if was_stopped { Ok(()) } else { outcome.and(stopped) }
    }

    /// Checks the card's health, answers firmware's page requests, and destroys the objects that
    /// were dropped. May sleep.
    ///
    /// A host calls this every second or so, and also when [`interrupt`](Self::interrupt) says so.
    /// A command that has to wait answers page requests by itself, since it may be waiting for them.
    ///
    /// A [fatal](Error::is_fatal) error means that the card has failed. It has then been reset, if
    /// the host can do that, and the way back is [`reopen`](Self::reopen). After any other error
    /// the card goes on working.
    pub fn maintain(&self) -> Result<()> {
        let outcome = self.examine().and_then(|()| self.serve_pages().and(self.end_orphans()));
        self.halt_if_failed(true);
        self.failure().map_or(outcome, Err)
    }

    fn end_orphans(&self) -> Result<()> {
        let _turn = self.0.ending_orphans.lock(self.platform());
        let orphans = mem::take(&mut *self.0.orphans.lock());
        self.end_all(orphans)?;
        self.clear_unused_rates()
    }

    fn serve_pages(&self) -> Result<()> {
        let mut outcome = Ok(());
        // A second request can arrive while the first is answered, but not for ever.
        for _ in 0..64 {
            if !self.drain_events(false).maintenance {
                break;
            }
            // Whoever has the function looks for requests again when it is done.
            let Some(mut function) = self.0.function.try_lock(self.platform()) else { break };
            let request =
                self.0.events.lock().as_mut().and_then(|events| events.page_requests.pop());
            if let Some(request) = request {
                outcome = outcome.and(function.pages.answer(&self.0.queue, request));
            }
            self.0.firmware_pages.store(function.pages.lent(), Ordering::Relaxed);
        }
        outcome
    }

    /// Sends a command without waiting for it, or fails with [`Error::Busy`] if every slot is in
    /// use. It takes the commands that [`Commands::call`] does.
    ///
    /// Never sleeps if the command and its reply have at most 528 bytes each.
    pub fn submit(&self, input: &[u8], output_len: usize) -> Result<Pending<P>> {
        check_harmless(input)?;
        self.0.queue.submit(input, output_len)
    }

    /// [`submit`](Self::submit) for any command.
    ///
    /// # Safety
    ///
    /// As for [`Backend::exec`].
    pub unsafe fn submit_unchecked(&self, input: &[u8], output_len: usize) -> Result<Pending<P>> {
        self.0.queue.submit(input, output_len)
    }

    /// Waits until [`Pending::poll`] is ready, as any other command waits: it watches the card's
    /// health and answers page requests. May sleep.
    pub fn wait_for(&self, pending: &mut Pending<P>) {
        pending.wait(&mut || _ = self.serve_pages());
    }

    /// The running firmware's release. Never sleeps.
    pub fn firmware_version(&self) -> FirmwareVersion {
        self.0.queue.registers().firmware_version()
    }

    /// The board's PSID, such as `MT_2430110027`, padded with zeros. May sleep.
    pub fn board_id(&self) -> Result<[u8; 16]> {
        Ok(*self.call(&query_adapter_in::request())?.query_adapter_struct().vsd_contd_psid())
    }

    /// The count of 4 KiB pages that firmware has. Never sleeps.
    pub fn firmware_pages(&self) -> usize {
        self.0.firmware_pages.load(Ordering::Relaxed)
    }

    /// The handle that DMA buffers are allocated from.
    pub fn bus(&self) -> &Bus<P> {
        self.0.queue.bus()
    }

    /// The platform that the card was opened on.
    pub fn platform(&self) -> &P {
        self.bus().platform()
    }

    /// The host's allocator.
    pub fn allocator(&self) -> P::Allocator {
        self.bus().allocator()
    }

    /// The number of the doorbell page that queues use.
    pub fn uar_number(&self) -> Result<u32> {
        Ok(self.0.doorbells.as_ref().ok_or(Error::Closed)?.0)
    }

    pub(crate) fn rates(&self) -> Turn<'_, RateTable<P>, P> {
        self.0.rates.lock(self.platform())
    }

    pub(crate) fn root_table(&self) -> Turn<'_, Option<FlowTable<P>>, P> {
        self.0.root_table.lock(self.platform())
    }

    #[inline]
    pub(crate) fn trust_copy(&self) -> &TrustCopy {
        &self.0.trust
    }

    pub(crate) fn doorbells(&self) -> Result<BarPage<P>> {
        Ok(self.0.doorbells.as_ref().ok_or(Error::Closed)?.1.clone())
    }
}

impl<P: Platform> Backend for Device<P> {
    unsafe fn exec(&self, input: &[u8], output: &mut [u8]) -> Result<()> {
        // A failure to give pages reaches the caller as firmware's refusal of the command.
        let mut run = || self.0.queue.run(input, output, &mut || _ = self.serve_pages());
        self.following_trust(input, &mut run)
    }
}

impl<P: Platform> Firmware for Device<P> {
    fn caps(&self) -> &Caps {
        &self.0.caps
    }

    fn kept_qos(&self, edit: &mut dyn FnMut(&mut KeptQos)) {
        edit(&mut self.0.heritage.lock().qos);
    }
}
