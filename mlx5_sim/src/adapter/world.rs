//! The cards that share a virtual clock, and how that clock moves.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::cable::{Wire, carry};
use super::memory::HostMemory;
use crate::{Card, Clock, Config, VirtualClock};

/// While another thread may be at work, a wait gives it this much real time...
const PATIENCE: Duration = Duration::from_micros(200);
/// ...and then moves the clock by no more than this.
const CAUTIOUS_STEP: Duration = Duration::from_millis(20);

/// The page size that a host starts with, so that a whole test suite can be run with another.
static PAGE_SHIFT: LazyLock<u8> = LazyLock::new(|| match std::env::var("MLX5_SIM_PAGE_SHIFT") {
    Err(_) => 12,
    Ok(text) => (text.trim().parse().ok().filter(|shift| (12..=20).contains(shift)))
        .unwrap_or_else(|| panic!("MLX5_SIM_PAGE_SHIFT must be 12 to 20, not `{text}`")),
});

thread_local! {
    /// Lives as long as its thread.
    static THREAD: Arc<()> = Arc::new(());
    static IN_HANDLER: Cell<bool> = const { Cell::new(false) };
}

pub(super) type Handler = Arc<dyn Fn(u16) + Send + Sync>;

/// A card and the host around it.
pub(super) struct Socket {
    pub card: Card,
    pub handler: Option<Handler>,
    /// Whether a thread is in the handler, which like a real one is not entered twice.
    handling: bool,
    pub reset_works: bool,
    pub page_shift: u8,
}

impl Socket {
    pub fn memory(&mut self) -> &mut HostMemory {
        self.card.bus_mut().expect("the card was made with this bus")
    }
}

pub(super) struct World {
    pub sockets: Vec<Socket>,
    /// The cable, if there are two sockets.
    pub wire: Option<Arc<Mutex<Wire>>>,
    /// Whether waiting moves the clock.
    pub clock_runs: bool,
    /// How often a driver has waited.
    pub waits: u64,
    /// The threads that have been here.
    threads: Vec<Weak<()>>,
}

impl World {
    fn next_deadline(&self) -> Option<Duration> {
        let arrival = self.wire.as_ref().and_then(|wire| wire.lock().next_arrival());
        self.sockets.iter().filter_map(|socket| socket.card.next_deadline()).chain(arrival).min()
    }
}

pub(super) struct Shared {
    pub clock: VirtualClock,
    world: Mutex<World>,
    changed: Condvar,
}

impl Shared {
    pub fn new(configs: impl IntoIterator<Item = Config>) -> Self {
        let clock = VirtualClock::default();
        let socket = |config| Socket {
            card: Card::new(config, HostMemory::default(), clock.clone()),
            handler: None,
            handling: false,
            reset_works: true,
            page_shift: *PAGE_SHIFT,
        };
        let sockets = configs.into_iter().map(socket).collect();
        let world = Mutex::new(World {
            sockets,
            wire: None,
            clock_runs: true,
            waits: 0,
            threads: Vec::new(),
        });
        Self { clock, world, changed: Condvar::new() }
    }

    pub fn lock(&self) -> MutexGuard<'_, World> {
        let mut world = self.world.lock();
        // A thread that is being torn down has no token, and needs none.
        _ = THREAD.try_with(|thread| {
            if !world.threads.iter().any(|known| known.as_ptr() == Arc::as_ptr(thread)) {
                world.threads.retain(|known| known.strong_count() > 0);
                world.threads.push(Arc::downgrade(thread));
            }
        });
        world
    }

    /// Does everything that is due now.
    pub fn settle(&self, world: &mut World) {
        let now = self.clock.now();
        loop {
            if let Some(wire) = &world.wire {
                carry(wire, &mut world.sockets, now);
            }
            if world.next_deadline().is_none_or(|deadline| deadline > now) {
                break;
            }
            for socket in &mut world.sockets {
                socket.card.poll();
            }
        }
        self.changed.notify_all();
    }

    /// Calls the handlers of raised vectors, with the world unlocked. Returns whether there were any.
    pub fn deliver_interrupts(&self, world: &mut MutexGuard<World>) -> bool {
        let mut delivered = false;
        while !IN_HANDLER.get() {
            let raised = world.sockets.iter_mut().enumerate().find_map(|(index, socket)| {
                let handler = socket.handler.clone().filter(|_| !socket.handling)?;
                Some((index, handler, socket.memory().interrupts.pop_first()?))
            });
            let Some((index, handler, vector)) = raised else { break };
            world.sockets[index].handling = true;
            IN_HANDLER.set(true);
            MutexGuard::unlocked(world, move || handler(vector));
            IN_HANDLER.set(false);
            world.sockets[index].handling = false;
            delivered = true;
        }
        delivered
    }

    /// Moves the clock to the next deadline or to `limit`, and does what is due then.
    fn step(&self, world: &mut MutexGuard<World>, limit: Duration) {
        self.clock.advance_to(world.next_deadline().map_or(limit, |deadline| deadline.min(limit)));
        self.settle(world);
        self.deliver_interrupts(world);
    }

    pub fn advance(&self, duration: Duration) {
        let mut world = self.lock();
        self.deliver_interrupts(&mut world);
        let end = self.clock.now().saturating_add(duration);
        loop {
            self.step(&mut world, end);
            if self.clock.now() >= end || world.next_deadline().is_none_or(|next| next > end) {
                return self.step(&mut world, end);
            }
        }
    }

    /// Returns as soon as anything has happened, as a wait always may.
    pub fn wait(&self, word: &AtomicU32, seen: u32, timeout: Duration) {
        let mut world = self.lock();
        world.waits += 1;
        if self.deliver_interrupts(&mut world) || word.load(Ordering::Acquire) != seen {
            return;
        }
        let start = self.clock.now();
        let alone = world.threads.iter().filter(|thread| thread.strong_count() > 0).count() <= 1;
        if alone && world.clock_runs {
            return self.step(&mut world, start.saturating_add(timeout));
        }
        if self.changed.wait_for(&mut world, PATIENCE).timed_out() && world.clock_runs {
            self.step(&mut world, start + timeout.min(CAUTIOUS_STEP));
        }
    }

    pub fn wake(&self) {
        // A waiter holds the lock from its look at the word until it sleeps.
        drop(self.lock());
        self.changed.notify_all();
    }
}
