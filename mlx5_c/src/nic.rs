//! A network interface, for a kernel's own network stack.
//!
//! The Rust-for-Linux module compiles this file too, with its own `Card`, so that one `netdev.c`
//! serves both modules. It may use nothing else of this crate.

use core::ffi::{c_char, c_int, c_void};
use core::fmt::Display;
use core::mem::MaybeUninit;
use core::ptr::NonNull;

use mlx5_core::{Errno, Result};
use mlx5_en::qos::Failure;
use mlx5_en::{Filter, SendError};
use mlx5_nic::c::{
    Callbacks, Text, Token, array, array_mut, errno, give, mlx5rs_frame, mlx5rs_qos, mlx5rs_stack,
    negative, take,
};
use mlx5_nic::{Function, Info, Level, Nic, Room, SelfTestError, Settings, Stack, Totals};

use crate::Card;

/// From `mlx5rs_nic_transmit`: the frame was taken, and the queue now has no room.
pub const MLX5RS_QUEUE_FULL: c_int = 1;
/// From `mlx5rs_nic_transmit`: the frame was not taken, but will be if it is copied into one piece.
pub const MLX5RS_WANTS_ONE_PIECE: c_int = 2;

/// A running card. Any thread may use it.
pub struct mlx5rs_device(pub(crate) Function<Card>);

/// A network interface. Any thread may use it. Channel N raises MSI-X vector N + 1, whose handler
/// only has the channel polled.
pub struct mlx5rs_nic(Nic<Card, Callbacks>);

/// The destinations that an interface accepts besides its own address and broadcasts.
#[repr(C)]
pub struct mlx5rs_filter {
    /// More addresses of its own, of 6 bytes each.
    pub unicast: *const u8,
    /// Groups, of 6 bytes each.
    pub multicast: *const u8,
    /// The count of addresses in `unicast`.
    pub unicast_count: u32,
    /// The count of addresses in `multicast`.
    pub multicast_count: u32,
    /// Every group.
    pub all_multicast: bool,
    /// Every frame.
    pub promiscuous: bool,
}

impl mlx5rs_nic {
    #[cold]
    fn fail(&self, reason: &dyn Display, errno: c_int) -> c_int {
        self.0.stack().log(Level::Warning, format_args!("{reason}"));
        errno
    }

    /// Ends a call that may sleep.
    fn finish(&self, outcome: Result<()>) -> c_int {
        self.0.function().platform().release_freed();
        outcome.map_or_else(|error| self.fail(&error, errno(&error)), |()| 0)
    }

    fn changed(&self, outcome: Result<(), Failure>) -> c_int {
        outcome.map_or_else(|failure| self.fail(&failure, errno(&failure.cause)), |()| 0)
    }
}

/// Serves the interrupt of commands and events. Returns whether `mlx5rs_nic_service` is due, or without
/// an interface `mlx5rs_device_maintain` and `mlx5rs_device_next_event`. Never sleeps.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5rs_device_interrupt(device: &mlx5rs_device) -> bool {
    device.0.interrupt()
}

/// Runs a verified RDMA transfer between two RC QPs of the card, with this traffic class, and writes
/// one line about it to `report`. The port must be on, and `mlx5rs_verbs` not open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5rs_device_self_test(
    device: &mlx5rs_device,
    traffic_class: u8,
    report: *mut c_char,
    room: usize,
) -> c_int {
    let outcome = device.0.self_test(traffic_class);
    device.0.platform().release_freed();
    let (verdict, status): (&dyn Display, _) = match &outcome {
        Ok(passed) => (passed, 0),
        Err(failure @ SelfTestError::Driver(error)) => (failure, errno(error)),
        Err(failure) => (failure, negative(Errno::EIO)),
    };
    // SAFETY: `report` has this room.
    Text::fill(unsafe { array_mut(report, room) }, format_args!("{verdict}"));
    status
}

/// Makes an interface with up to `channels` channels. It sends no command, so the host can do this
/// before it serves the card's interrupts. `stack` stays in place, and `rss_key` is 40 random bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5rs_nic_create(
    device: &mlx5rs_device,
    stack: &'static mlx5rs_stack,
    context: *mut c_void,
    channels: u16,
    rss_key: *const u8,
    nic: &mut MaybeUninit<*mut mlx5rs_nic>,
) -> c_int {
    // SAFETY: the caller answers for the callbacks and for the key's length.
    let (stack, rss_key) = unsafe { (Callbacks::new(stack, context), &*rss_key.cast()) };
    let made = stack.and_then(|stack| Nic::new(&device.0, stack, channels, rss_key));
    let given = made.and_then(|made| give(mlx5rs_nic(made), device.0.allocator(), nic));
    given.map_or_else(|error| errno(&error), |()| 0)
}

/// Stops the interface if need be, and frees it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5rs_nic_free(nic: NonNull<mlx5rs_nic>) {
    // SAFETY: this call ends the handle.
    let nic = unsafe { take(nic, |it| it.0.function().allocator()) };
    mlx5rs_nic_stop(&nic);
}

/// Sets the card up for Ethernet, with its own address and an MTU of 1500. The interface is down.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5rs_nic_start(nic: &mlx5rs_nic, info: &mut MaybeUninit<Info>) -> c_int {
    nic.finish(nic.0.start().map(|found| _ = info.write(found)))
}

/// Undoes `mlx5rs_nic_start`, and `mlx5rs_nic_up` if need be.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5rs_nic_stop(nic: &mlx5rs_nic) {
    nic.0.stop();
    nic.finish(Ok(()));
}

/// Makes the queues, and reports the link.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5rs_nic_up(nic: &mlx5rs_nic) -> c_int {
    nic.finish(nic.0.up())
}

/// Ends the queues. Their packets and buffers go back to the stack.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5rs_nic_down(nic: &mlx5rs_nic) {
    nic.0.down();
    nic.finish(Ok(()));
}

/// Watches the card's health, takes its events, and mends what has failed: a queue, or the whole card.
/// Call it every second, when `mlx5rs_device_interrupt` says so, and when the stack is asked to.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5rs_nic_service(nic: &mlx5rs_nic) {
    nic.0.service();
    nic.finish(Ok(()));
}

/// Posts a frame, which the card sees at the next `mlx5rs_nic_flush`. With 0 or `MLX5RS_QUEUE_FULL` it
/// was taken, and stays mapped until `packet` comes back. The caller holds the channel's lock for
/// sends. Never sleeps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5rs_nic_transmit(
    nic: &mlx5rs_nic,
    channel: u16,
    frame: &mlx5rs_frame,
    packet: NonNull<c_void>,
) -> c_int {
    // SAFETY: the caller answers for the frame's arrays.
    let frame = unsafe { frame.decode() };
    // SAFETY: the caller keeps the frame mapped.
    match unsafe { nic.0.transmit(channel, frame, Token(packet)) }.map_err(|(error, _)| error) {
        Ok(Room::Left) => 0,
        Ok(Room::Full) => MLX5RS_QUEUE_FULL,
        Err(error) if mlx5_nic::wants_one_piece(error, &frame) => MLX5RS_WANTS_ONE_PIECE,
        Err(SendError::Full) => negative(Errno::ENOSPC),
        Err(SendError::NotWorking) => negative(Errno::EAGAIN),
        Err(SendError::Unsupported) => negative(Errno::EOPNOTSUPP),
        Err(_) => negative(Errno::EINVAL),
    }
}

/// Rings the doorbell for the frames that were posted, under the same lock. Never sleeps.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5rs_nic_flush(nic: &mlx5rs_nic, channel: u16) {
    nic.0.flush(channel);
}

/// Delivers up to `budget` frames, takes back what has been sent, and returns the count of frames. If
/// that is `budget`, the host polls again, and otherwise it calls `mlx5rs_nic_arm`. Never sleeps.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5rs_nic_poll(nic: &mlx5rs_nic, channel: u16, budget: u32) -> u32 {
    nic.0.poll(channel, budget)
}

/// Has the channel raise its interrupt when there is more to poll. It may meet the channel's next poll
/// on another processor. Never sleeps.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5rs_nic_arm(nic: &mlx5rs_nic, channel: u16) {
    nic.0.arm(channel);
}

/// Has the queues made again, because a channel's frames are not completing. Never sleeps.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5rs_nic_timed_out(nic: &mlx5rs_nic, channel: u16) {
    nic.0.transmit_timed_out(channel);
}

/// Gives the present settings.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5rs_nic_get_settings(nic: &mlx5rs_nic, settings: &mut MaybeUninit<Settings>) {
    settings.write(nic.0.settings());
}

/// Changes the settings, or after a failure returns to the old ones. A new MTU, count of channels or
/// size of queue makes the queues anew, and new frames are refused meanwhile.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5rs_nic_configure(nic: &mlx5rs_nic, settings: &Settings) -> c_int {
    nic.finish(nic.0.configure(settings))
}

/// Replaces the filter. With more addresses than the card can hold, it accepts every group, or every
/// frame.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5rs_nic_set_filter(nic: &mlx5rs_nic, filter: &mlx5rs_filter) -> c_int {
    let mlx5rs_filter { all_multicast, promiscuous, .. } = *filter;
    // SAFETY: the arrays are as long as the filter says, and a `Mac` is its six bytes.
    let (unicast, multicast) = unsafe {
        let unicast = array(filter.unicast.cast(), filter.unicast_count as usize);
        (unicast, array(filter.multicast.cast(), filter.multicast_count as usize))
    };
    nic.finish(nic.0.set_filter(&Filter { unicast, multicast, all_multicast, promiscuous }))
}

/// Gives the main counts. Never sleeps.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5rs_nic_get_totals(nic: &mlx5rs_nic, totals: &mut MaybeUninit<Totals>) {
    totals.write(nic.0.totals());
}

/// Gives up to `room` statistics, and returns how many there are, which never changes. `names` has 32
/// bytes for each. Either array may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5rs_nic_statistics(
    nic: &mlx5rs_nic,
    names: *mut c_char,
    values: *mut u64,
    room: usize,
) -> usize {
    // SAFETY: an array that is not null has this room.
    let (names, values) =
        unsafe { (array_mut(names.cast::<[c_char; 32]>(), room), array_mut(values, room)) };
    let mut count: usize = 0;
    nic.0.statistics(!values.is_empty(), &mut |name, value| {
        names.get_mut(count).into_iter().for_each(|place| _ = place.write(Text::array(name)));
        values.get_mut(count).into_iter().for_each(|place| _ = place.write(value));
        count = count.wrapping_add(1);
    });
    count
}

/// As `mlx5rs_qos_get`. It logs nothing.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5rs_nic_qos_get(
    nic: &mlx5rs_nic,
    selected: u32,
    qos: &mut MaybeUninit<mlx5rs_qos>,
) -> c_int {
    let read = nic.0.with_qos(|port| qos.write(mlx5rs_qos::EMPTY).read(port, selected));
    read.map_or_else(|error| errno(&error), |()| 0)
}

/// As `mlx5rs_qos_set`, but any number of threads may call it.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5rs_nic_qos_set(nic: &mlx5rs_nic, selected: u32, qos: &mlx5rs_qos) -> c_int {
    nic.changed(nic.0.with_qos(|port| qos.write(port, selected)))
}

/// Classifies by a table such as DCB's application table: 64 bytes, with a bit for each priority that
/// the DSCP is mapped to. The highest counts, and a DSCP with none has its default. The port trusts
/// the DSCP unless the table is empty.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5rs_nic_set_dscp_table(nic: &mlx5rs_nic, table: *const u8) -> c_int {
    // SAFETY: the table has 64 bytes.
    nic.changed(nic.0.set_dscp_table(unsafe { &*table.cast() }))
}
