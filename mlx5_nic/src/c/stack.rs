//! [`Stack`] over a C host's callbacks.

use core::ffi::{c_char, c_int, c_void};
use core::fmt;
use core::ptr::NonNull;
use core::time::Duration;

use mlx5_core::{Errno, Error, Event, Result};
use mlx5_en::raw::{Fragment, Frame};
use mlx5_en::{Link, Offloads, Received};

use super::{array, from_errno, mlx5rs_event, negative, with_text};
use crate::{Level, Stack};

/// What the card found in a received frame.
#[repr(C)]
pub struct mlx5rs_received {
    /// Its length, without a stripped tag.
    pub len: u32,
    /// Its RSS hash, if `hashed` is set.
    pub hash: u32,
    /// The VLAN tag that was stripped, if `tagged` is set.
    pub vlan: u16,
    /// Whether a tag was stripped.
    pub tagged: bool,
    /// Whether it has a hash.
    pub hashed: bool,
    /// Whether the hash covers TCP or UDP ports as well as addresses.
    pub hashed_ports: bool,
    /// Whether it is TCP or UDP, with its checksum and its IP header found right.
    pub checksum_ok: bool,
}

/// A piece of a frame, as the card reaches it.
#[repr(C)]
#[allow(missing_docs)]
pub struct mlx5rs_fragment {
    pub address: u64,
    pub len: u32,
}

/// A frame to send.
#[repr(C)]
pub struct mlx5rs_frame {
    /// Its first piece, with all its headers. The driver may copy some of it.
    pub head: *const u8,
    /// The bus address of `head`.
    pub address: u64,
    /// The rest of it.
    pub fragments: *const mlx5rs_fragment,
    /// The length of `head`.
    pub head_len: u32,
    /// The count of `fragments`.
    pub fragment_count: u16,
    /// Cuts a TCP segment into frames with this much payload, unless it is 0.
    pub mss: u16,
    /// A VLAN tag to insert, if `tagged` is set.
    pub vlan: u16,
    /// Whether to insert one.
    pub tagged: bool,
    /// Fills in the IP and the TCP or UDP checksums.
    pub checksums: bool,
}

impl mlx5rs_frame {
    /// The frame as the driver takes it.
    ///
    /// # Safety
    ///
    /// Its two arrays are as long as it says.
    #[inline(always)]
    pub unsafe fn decode(&self) -> Frame<'_> {
        let (ip_checksum, transport_checksum) = (self.checksums, self.checksums);
        let vlan = self.tagged.then_some(self.vlan);
        // SAFETY: the caller's promise is passed on, and the two kinds of fragment have one layout.
        unsafe {
            Frame {
                head: array(self.head, self.head_len as usize),
                address: self.address,
                fragments: array(self.fragments.cast::<Fragment>(), self.fragment_count.into()),
                offloads: Offloads { ip_checksum, transport_checksum, mss: self.mss, vlan },
            }
        }
    }
}

/// A host's network stack. Only `event` may be NULL, and only those that say so may sleep.
///
/// A channel is a send queue, a receive queue and their interrupt. The host polls each from one
/// context at a time, as Linux's NAPI does, and has a lock for its sends.
#[repr(C)]
pub struct mlx5rs_stack {
    /// Gets ready to lend the channel up to `buffers` buffers of `buffer_bytes`, and to poll it.
    /// May sleep.
    pub start: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            channel: u16,
            buffers: u32,
            buffer_bytes: u32,
        ) -> c_int,
    >,
    /// Stops polling the channel, and waits for a poll that is running. May sleep.
    pub pause: Option<unsafe extern "C" fn(context: *mut c_void, channel: u16)>,
    /// Undoes the rest of `start`. The channel's packets and buffers are back, unless the card could
    /// neither be stopped nor reset. May sleep.
    pub finish: Option<unsafe extern "C" fn(context: *mut c_void, channel: u16)>,
    /// Has `mlx5rs_nic_poll` called soon. May sleep.
    pub request_poll: Option<unsafe extern "C" fn(context: *mut c_void, channel: u16)>,
    /// Has `mlx5rs_nic_service` called within `delay_ms`.
    pub request_service: Option<unsafe extern "C" fn(context: *mut c_void, delay_ms: u32)>,
    /// Takes the lock under which the host calls `mlx5rs_nic_transmit`.
    pub lock_sends: Option<unsafe extern "C" fn(context: *mut c_void, channel: u16)>,
    /// Releases it.
    pub unlock_sends: Option<unsafe extern "C" fn(context: *mut c_void, channel: u16)>,
    /// Gives a buffer that is mapped for the card to write, and its bus address; or NULL.
    pub allocate: Option<
        unsafe extern "C" fn(context: *mut c_void, channel: u16, address: *mut u64) -> *mut c_void,
    >,
    /// Takes a buffer with a frame, and returns whether there was memory to pass it on.
    pub deliver: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            channel: u16,
            buffer: *mut c_void,
            frame: *const mlx5rs_received,
        ) -> bool,
    >,
    /// Takes back a buffer that holds no frame.
    pub release:
        Option<unsafe extern "C" fn(context: *mut c_void, channel: u16, buffer: *mut c_void)>,
    /// Takes back a packet, which was `sent` or else dropped.
    pub complete: Option<
        unsafe extern "C" fn(context: *mut c_void, channel: u16, packet: *mut c_void, sent: bool),
    >,
    /// Follows each poll's calls of `complete`, still under the lock for sends.
    pub reclaimed: Option<unsafe extern "C" fn(context: *mut c_void, channel: u16, has_room: bool)>,
    /// The link has changed. Its speed is 0 if it is down or not known. May sleep.
    pub link: Option<unsafe extern "C" fn(context: *mut c_void, up: bool, mbps: u32)>,
    /// Sees each of the card's events, for the sake of RDMA. May sleep.
    pub event: Option<unsafe extern "C" fn(context: *mut c_void, event: *const mlx5rs_event)>,
    /// Logs one line, which has no newline. May sleep.
    pub log:
        Option<unsafe extern "C" fn(context: *mut c_void, warning: bool, message: *const c_char)>,
}

/// A pointer of the host's, which the driver only hands back.
pub struct Token(pub NonNull<c_void>);

// SAFETY: the host takes its packets and buffers back on any thread.
unsafe impl Send for Token {}

/// A C host's callbacks with their context.
pub struct Callbacks {
    calls: &'static mlx5rs_stack,
    context: *mut c_void,
}

// SAFETY: whoever made it has promised that the callbacks work on any thread.
unsafe impl Send for Callbacks {}
// SAFETY: as for `Send`.
unsafe impl Sync for Callbacks {}

impl Callbacks {
    /// Checks that no callback is missing.
    ///
    /// # Safety
    ///
    /// With this context, each does what [`mlx5rs_stack`] says, on any thread.
    pub unsafe fn new(calls: &'static mlx5rs_stack, context: *mut c_void) -> Result<Self> {
        macro_rules! require {
            ($($name:ident)*) => {$(
                calls.$name.ok_or(Error::Invalid(concat!("the stack needs `", stringify!($name), "`")))?;
            )*};
        }
        require!(start pause finish request_poll request_service lock_sends unlock_sends);
        require!(allocate deliver release complete reclaimed link log);
        Ok(Self { calls, context })
    }
}

/// Calls one of the host's functions, if it has it.
macro_rules! call {
    ($self:ident.$name:ident($($argument:expr),*)) => {
        // SAFETY: `Callbacks::new` has the host's promise, and each pointer lasts for the call.
        $self.calls.$name.map(|function| unsafe { function($self.context, $($argument),*) })
    };
}

// SAFETY: `mlx5rs_stack` asks the same of `allocate` as the trait does.
unsafe impl Stack for Callbacks {
    type Packet = Token;
    type Buffer = Token;

    fn start(&self, channel: u16, buffers: u32, buffer_bytes: u32) -> Result<()> {
        match call!(self.start(channel, buffers, buffer_bytes)).unwrap_or(0) {
            status if status == negative(Errno::ENOMEM) => Err(Error::OutOfMemory),
            status => from_errno(status),
        }
    }

    fn pause(&self, channel: u16) {
        call!(self.pause(channel));
    }

    fn finish(&self, channel: u16) {
        call!(self.finish(channel));
    }

    fn request_poll(&self, channel: u16) {
        call!(self.request_poll(channel));
    }

    fn request_service(&self, delay: Duration) {
        call!(self.request_service(delay.as_millis() as u32));
    }

    #[inline(always)]
    fn with_sends_locked(&self, channel: u16, work: impl FnOnce()) {
        call!(self.lock_sends(channel));
        work();
        call!(self.unlock_sends(channel));
    }

    #[inline(always)]
    fn allocate(&self, channel: u16) -> Option<(u64, Token)> {
        let mut address = 0;
        let buffer = NonNull::new(call!(self.allocate(channel, &mut address))?)?;
        Some((address, Token(buffer)))
    }

    #[inline(always)]
    fn deliver(&self, channel: u16, buffer: Token, frame: &Received) -> bool {
        let (hash, vlan) = (frame.hash(), frame.vlan());
        let frame = mlx5rs_received {
            len: frame.bytes() as u32,
            hash: hash.map_or(0, |hash| hash.value),
            vlan: vlan.unwrap_or(0),
            tagged: vlan.is_some(),
            hashed: hash.is_some(),
            hashed_ports: hash.is_some_and(|hash| hash.covers_ports),
            checksum_ok: frame.transport_checksum_ok(),
        };
        call!(self.deliver(channel, buffer.0.as_ptr(), &frame)).unwrap_or(false)
    }

    fn release(&self, channel: u16, buffer: Token) {
        call!(self.release(channel, buffer.0.as_ptr()));
    }

    #[inline(always)]
    fn complete(&self, channel: u16, packet: Token, sent: bool) {
        call!(self.complete(channel, packet.0.as_ptr(), sent));
    }

    #[inline(always)]
    fn reclaimed(&self, channel: u16, has_room: bool) {
        call!(self.reclaimed(channel, has_room));
    }

    fn link(&self, link: Link) {
        call!(self.link(link.up, link.mbps.unwrap_or(0)));
    }

    fn event(&self, event: Event) {
        call!(self.event(&mlx5rs_event::from(event)));
    }

    fn log(&self, level: Level, message: fmt::Arguments<'_>) {
        with_text(message, &|text| {
            call!(self.log(level == Level::Warning, text));
        });
    }
}
