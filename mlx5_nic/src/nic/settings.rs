//! What a host can change while the interface runs.

use mlx5_core::heap::Boxed;
use mlx5_core::host::HostBox;
use mlx5_core::{Error, Firmware, Platform, Result};
use mlx5_en::qos::{DSCPS, DscpMap, Failure, Qos, Trust};
use mlx5_en::{Ethernet, Filter, Mac, Moderation, QueueId};

use super::{NO_LINK, Nic, State};
use crate::Stack;

/// The least size of a queue.
const LEAST_QUEUE: u32 = 64;

/// The settings of an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Settings {
    /// Its address.
    pub mac: [u8; 6],
    /// The longest IP packet.
    pub mtu: u16,
    /// How many channels run.
    pub channels: u16,
    /// Whether received VLAN tags are stripped.
    pub strip_vlan: bool,
    /// The buffers of each receive queue, from 64 on. It is rounded up to a power of two.
    pub receive_queue: u32,
    /// The same for the 64-byte blocks of each send queue. Most frames take one or two.
    pub send_queue: u32,
    /// How many microseconds an interrupt for received frames is held back.
    pub receive_us: u32,
    /// How many frames end that wait.
    pub receive_frames: u32,
    /// How many microseconds an interrupt for sent frames is held back.
    pub send_us: u32,
    /// How many completions end that wait.
    pub send_frames: u32,
}

impl Settings {
    pub(super) fn initial(channels: u16, moderates: bool) -> Self {
        let moderation = |value| if moderates { value } else { 0 };
        Self {
            mac: [0; 6],
            mtu: 1500,
            channels,
            strip_vlan: false,
            receive_queue: 1024,
            send_queue: 1024,
            receive_us: moderation(16),
            receive_frames: moderation(32),
            send_us: moderation(16),
            send_frames: moderation(32),
        }
    }

    fn moderation(&self) -> [Moderation; 2] {
        [(self.receive_frames, self.receive_us), (self.send_frames, self.send_us)]
            .map(|(count, period_us)| Moderation { count, period_us })
    }

    /// What queues are made with.
    fn shape(&self) -> (u16, u16, u32, u32) {
        (self.mtu, self.channels, self.receive_queue, self.send_queue)
    }

    /// Gives a channel's queues the settings that differ from `old`, or that new queues lack.
    pub(super) fn tune<P: Platform>(
        &self,
        ethernet: &Ethernet<P>,
        queues: [QueueId; 2],
        old: Option<&Self>,
    ) -> Result<()> {
        let before = old.map_or([Moderation { count: 0, period_us: 0 }; 2], Self::moderation);
        for ((queue, wanted), before) in queues.into_iter().zip(self.moderation()).zip(before) {
            if wanted != before {
                ethernet.set_moderation(queue, wanted)?;
            }
        }
        match old {
            Some(old) if old.strip_vlan != self.strip_vlan => {
                ethernet.set_vlan_stripping(queues[0], self.strip_vlan)
            }
            _ => Ok(()),
        }
    }
}

/// The interface's own copy of a [`Filter`].
pub struct Addresses<P: Platform> {
    unicast: HostBox<P, [Mac]>,
    multicast: HostBox<P, [Mac]>,
    all_multicast: bool,
    promiscuous: bool,
}

impl<P: Platform> Addresses<P> {
    pub fn none(allocator: &P::Allocator) -> Self {
        let [unicast, multicast] = [(); 2].map(|()| Boxed::empty(allocator.clone()));
        Self { unicast, multicast, all_multicast: false, promiscuous: false }
    }

    fn copy(filter: &Filter<'_>, allocator: &P::Allocator) -> Result<Self> {
        let copy = |list: &[Mac]| {
            let address = |index| list.get(index).copied().unwrap_or_default();
            Boxed::from_fn(list.len(), allocator.clone(), address)
        };
        let Filter { unicast, multicast, all_multicast, promiscuous } = *filter;
        Ok(Self {
            unicast: copy(unicast)?,
            multicast: copy(multicast)?,
            all_multicast,
            promiscuous,
        })
    }

    fn filter(&self) -> Filter<'_> {
        let Self { ref unicast, ref multicast, all_multicast, promiscuous } = *self;
        Filter { unicast, multicast, all_multicast, promiscuous }
    }

    /// Gives a new interface the filter.
    pub fn apply(&self, ethernet: &Ethernet<P>) -> Result<()> {
        if self.filter() == Filter::default() { Ok(()) } else { self.replace(ethernet) }
    }

    /// A list that the card cannot hold gives way to a filter that lets more through.
    fn replace(&self, ethernet: &Ethernet<P>) -> Result<()> {
        let exact = self.filter();
        let any_group = Filter { multicast: &[], all_multicast: true, ..exact };
        let anything = Filter { unicast: &[], promiscuous: true, ..any_group };
        let mut outcome = Ok(());
        for filter in [&exact, &any_group, &anything] {
            outcome = ethernet.set_filter(filter);
            if !matches!(
                outcome,
                Err(Error::OutOfRange { .. } | Error::Full(_) | Error::Invalid(_))
            ) {
                break;
            }
        }
        outcome
    }
}

impl<P: Platform, S: Stack> Nic<P, S> {
    /// The present settings.
    pub fn settings(&self) -> Settings {
        self.state().settings
    }

    /// Changes the settings, or after a failure returns to the old ones. A new MTU, count of channels
    /// or size of queue makes the queues anew, and new frames are refused meanwhile.
    pub fn configure(&self, wanted: &Settings) -> Result<()> {
        let wanted = self.check(wanted)?;
        let mut state = self.state();
        let old = state.settings;
        if wanted == old {
            return Ok(());
        }
        state.ethernet()?;
        self.change(&mut state, &old, &wanted).inspect_err(|_| {
            // What this leaves stopped is started by the next upkeep.
            if self.change(&mut state, &wanted, &old).is_err() && !state.is_running() {
                self.report_link(&mut state, NO_LINK);
            }
        })
    }

    #[inline(never)]
    fn check(&self, wanted: &Settings) -> Result<Settings> {
        let limits = Moderation::limits(self.function.device().caps());
        for Moderation { count, period_us } in wanted.moderation() {
            Error::check_range("the count of frames per interrupt", count, 0, limits.count)?;
            Error::check_range("the delay of an interrupt", period_us, 0, limits.period_us)?;
        }
        Error::check_range(
            "the count of channels",
            wanted.channels,
            1,
            self.channels.len() as u32,
        )?;
        let size = |entries: u32| {
            Error::check_range("the size of a queue", entries, LEAST_QUEUE, self.max_queue())
                .map(|entries| entries.checked_next_power_of_two().unwrap_or(entries))
        };
        let (receive_queue, send_queue) = (size(wanted.receive_queue)?, size(wanted.send_queue)?);
        Ok(Settings { receive_queue, send_queue, ..*wanted })
    }

    #[inline(never)]
    fn change(&self, state: &mut State<P>, old: &Settings, new: &Settings) -> Result<()> {
        state.settings = *new;
        if state.ethernet()?.mac()? != Mac(new.mac) {
            state.ethernet()?.set_mac(Mac(new.mac))?;
        }
        if old.shape() != new.shape() {
            self.stop_channels(state);
        }
        let ethernet = state.ethernet()?;
        if ethernet.mtu() != new.mtu {
            ethernet.set_mtu(new.mtu)?;
        }
        if state.up && !state.is_running() {
            return self.start_channels(state);
        }
        state.running.iter().flatten().try_for_each(|&queues| new.tune(ethernet, queues, Some(old)))
    }

    /// Replaces the destinations that are accepted besides the interface's address and broadcasts.
    /// With more than the card can hold, it accepts every group, or every frame.
    pub fn set_filter(&self, filter: &Filter<'_>) -> Result<()> {
        let mut state = self.state();
        if state.addresses.filter() == *filter {
            return Ok(());
        }
        let addresses = Addresses::copy(filter, &self.function.allocator())?;
        match state.ethernet().and_then(|ethernet| addresses.replace(ethernet)) {
            // A card that is being recovered gets the filter when it is back.
            Err(error) if state.port.is_some() && !error.is_fatal() => return Err(error),
            _ => state.addresses = addresses,
        }
        Ok(())
    }

    /// Lends `work` the port's QoS settings, which nothing else changes meanwhile.
    pub fn with_qos<R>(&self, work: impl FnOnce(Qos<'_>) -> R) -> R {
        let _turn = self.state();
        work(Qos::new(&self.function.device()))
    }

    /// Classifies by a table such as DCB's application table, which has a bit for each priority that a
    /// DSCP is mapped to. The highest counts, and a DSCP with none has its default. The port trusts
    /// the DSCP unless the table is empty.
    pub fn set_dscp_table(&self, table: &[u8; DSCPS]) -> Result<(), Failure> {
        self.with_qos(|qos| {
            let mut request = qos.request();
            if table.iter().all(|&priorities| priorities == 0) {
                request.set_trust(Trust::Pcp)?;
            } else if !qos.trust()?.uses_dscp() {
                request.set_trust(Trust::Dscp)?;
            }
            for ((dscp, priorities), default) in
                (0..64).zip(table).zip(DscpMap::default().as_array())
            {
                request
                    .map_dscp(dscp, priorities.checked_ilog2().map_or(*default, |it| it as u8))?;
            }
            qos.apply(&request, &mut ()).map(drop)
        })
    }
}
