//! The card as a platform for `mlx5_core`, in this process and on virtual time.

mod cable;
mod host;
mod memory;
mod platform;
mod world;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub use cable::{Cable, Impairments, Tapped};
pub use host::{SimAllocator, SimLock};
pub use platform::Direct;
use world::{Shared, Socket};

use crate::{Card, Config, Fault, Injection, Snapshot};

/// A card in a host, which implements [`Platform`](mlx5_core::platform::Platform). Clones are
/// handles to the same card, and any thread may use them.
///
/// The card does at once whatever is due, and a driver's `wait` moves the clock instead of
/// sleeping. While other threads that have used the card are alive, a wait first gives them a
/// moment, so that the clock runs at most 100 times as fast as real time.
#[derive(Clone)]
pub struct Sim {
    shared: Arc<Shared>,
    index: usize,
    allocator: SimAllocator,
}

impl Sim {
    /// Powers on a card of a [`Profile`](crate::Profile) or [`Config`].
    pub fn new(config: impl Into<Config>) -> Self {
        Self::at(Arc::new(Shared::new([config.into()])), 0)
    }

    fn at(shared: Arc<Shared>, index: usize) -> Self {
        Self { shared, index, allocator: SimAllocator::default() }
    }

    fn socket<R>(&self, action: impl FnOnce(&mut Socket) -> R) -> R {
        action(&mut self.shared.lock().sockets[self.index])
    }

    /// Works on the card itself, then delivers any interrupts. `action` must not use a `Sim`, and
    /// nor must the hooks that it installs.
    pub fn card<R>(&self, action: impl FnOnce(&mut Card) -> R) -> R {
        let mut world = self.shared.lock();
        let result = action(&mut world.sockets[self.index].card);
        self.shared.settle(&mut world);
        self.shared.deliver_interrupts(&mut world);
        result
    }

    /// The card's firmware as a command [`Backend`](mlx5_core::Backend). A function that
    /// nobody has enabled is [booted](Card::boot) first, as if another driver ran it.
    pub fn direct(&self) -> Direct {
        self.card(Card::boot);
        Direct(self.clone())
    }

    /// The card's state now.
    pub fn snapshot(&self) -> Snapshot {
        self.socket(|socket| socket.card.snapshot())
    }

    /// Lets `duration` pass, with everything that happens in it, interrupts included.
    pub fn advance(&self, duration: Duration) {
        self.shared.advance(duration);
    }

    /// With `false`, only [`advance`](Self::advance) moves the clock, so that no wait times out
    /// unless the test says so.
    pub fn set_clock_running(&self, running: bool) {
        self.shared.lock().clock_runs = running;
    }

    /// Calls `handler` with each raised vector. It runs when a driver waits or posts a command, and
    /// within [`advance`](Self::advance) or [`card`](Self::card), and never twice at once.
    pub fn on_interrupt(&self, handler: impl Fn(u16) + Send + Sync + 'static) {
        let old = self.socket(|socket| socket.handler.replace(Arc::new(handler)));
        drop(old);
    }

    /// Drops the handler, and whatever it holds.
    pub fn clear_interrupt_handler(&self) {
        let old = self.socket(|socket| socket.handler.take());
        drop(old);
    }

    /// Takes the vectors that have been raised and that no handler has had.
    pub fn take_interrupts(&self) -> Vec<u16> {
        self.socket(|socket| std::mem::take(&mut socket.memory().interrupts).into_iter().collect())
    }

    /// Makes something go wrong with the card, as [`Card::inject`] does.
    pub fn inject(&self, fault: impl Into<Injection>) {
        self.card(|card| card.inject(fault));
    }

    /// Injects [`Fault::PciUp`] or [`Fault::PciDown`].
    pub fn set_pci_link(&self, up: bool) {
        self.inject(if up { Fault::PciUp } else { Fault::PciDown });
    }

    /// With `false`, the host cannot reset the function.
    pub fn set_reset_works(&self, works: bool) {
        self.socket(|socket| socket.reset_works = works);
    }

    /// Sets the page size that the host reports, as a logarithm. At first it is 12, or the value
    /// of the environment variable `MLX5_SIM_PAGE_SHIFT`.
    pub fn set_page_shift(&self, shift: u8) {
        self.socket(|socket| socket.page_shift = shift);
    }

    /// How often the drivers of this card, and of one that is cabled to it, have waited.
    pub fn wait_count(&self) -> u64 {
        self.shared.lock().waits
    }

    /// How many host allocations, DMA allocations and DMA mappings have been asked for.
    pub fn allocation_count(&self) -> u64 {
        self.allocator.0.attempts.load(Relaxed)
    }

    /// Lets `skip` more of those succeed, and fails the one after.
    pub fn fail_allocation(&self, skip: u64) {
        self.fail_allocations(skip, 1);
    }

    /// Lets `skip` more of those succeed, and fails the `count` after them. It replaces any earlier
    /// call's failures, so a count of 0 ends them.
    pub fn fail_allocations(&self, skip: u64, count: u64) {
        let first = self.allocation_count().saturating_add(skip);
        *self.allocator.0.failing.lock() = first..first.saturating_add(count);
    }

    /// The host allocations that have not been freed.
    pub fn live_allocations(&self) -> usize {
        self.allocator.0.live.load(Relaxed)
    }

    /// The DMA allocations and mappings that have not been released.
    pub fn live_dma_buffers(&self) -> usize {
        self.socket(|socket| socket.memory().loan_count())
    }

    /// The card's [problems](Snapshot::problems), and any memory that the host has not got back.
    pub fn problems(&self) -> Vec<String> {
        let live =
            [(self.live_allocations(), "allocations"), (self.live_dma_buffers(), "DMA buffers")];
        let leaks = live.into_iter().filter(|&(count, _)| count > 0);
        let mut problems = self.snapshot().problems();
        problems.extend(leaks.map(|(count, what)| format!("{count} {what} not freed")));
        problems
    }

    /// Panics if there are [`problems`](Self::problems). A refused command is not one, since the
    /// driver was told; those are in [`Snapshot::failed_commands`].
    #[track_caller]
    pub fn assert_clean(&self) {
        let problems = self.problems();
        let refused = self.snapshot().failed_commands;
        assert!(problems.is_empty(), "the card is not clean: {problems:#?}\nrefused: {refused:#?}");
    }
}
