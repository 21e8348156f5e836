//! Posting work requests. Nothing here sleeps.

use core::ffi::{c_int, c_void};
use core::mem::ManuallyDrop;

use mlx5_core::Error;
use mlx5_en::Offloads;
use mlx5_ib::{Datagram, Operation, PostError, Remote, SendFlags, Sends, Sge};
use mlx5_nic::c::{array, errno};

use super::memory::{Key, mlx5rs_mr};
use super::qp::{mlx5rs_qp, mlx5rs_srq};
use crate::Card;
use crate::address::mlx5rs_ah;

/// Writes the data to `remote_address` under `rkey`.
pub const MLX5RS_OP_WRITE: u8 = 0;
/// The same, and completes a receive at the peer with `immediate`.
pub const MLX5RS_OP_WRITE_IMMEDIATE: u8 = 1;
/// Sends the data to the peer's next receive.
pub const MLX5RS_OP_SEND: u8 = 2;
/// The same, with `immediate`.
pub const MLX5RS_OP_SEND_IMMEDIATE: u8 = 3;
/// The same, and has the peer invalidate its fast key `rkey`.
pub const MLX5RS_OP_SEND_INVALIDATE: u8 = 4;
/// Fills the buffers from `remote_address` under `rkey`.
pub const MLX5RS_OP_READ: u8 = 5;
/// Compares and swaps 8 remote bytes as `extra.atomic` says, and fetches what they were.
pub const MLX5RS_OP_COMPARE_SWAP: u8 = 6;
/// Adds `extra.atomic.operand` to them, and fetches what they were.
pub const MLX5RS_OP_FETCH_ADD: u8 = 7;
/// Sends a datagram to `extra.datagram`.
pub const MLX5RS_OP_SEND_TO: u8 = 8;
/// The same, with `immediate`.
pub const MLX5RS_OP_SEND_TO_IMMEDIATE: u8 = 9;
/// Sends an Ethernet frame that starts with `extra.frame.headers` and goes on in the buffers.
pub const MLX5RS_OP_FRAME: u8 = 10;
/// Makes the fast key `extra.mr` reach what it was last mapped to.
pub const MLX5RS_OP_REGISTER: u8 = 11;
/// Makes the local fast key `rkey` reach nothing.
pub const MLX5RS_OP_INVALIDATE: u8 = 12;

/// The request gets a completion even if it succeeds.
pub const MLX5RS_SIGNALED: u8 = 1 << 0;
/// The receiver gets an event even if it waits only for solicited ones.
pub const MLX5RS_SOLICITED: u8 = 1 << 1;
/// It starts only when all earlier reads and atomics have completed.
pub const MLX5RS_FENCE: u8 = 1 << 2;
/// `data` is `count` bytes, which are copied into the request.
pub const MLX5RS_INLINE: u8 = 1 << 3;

/// One buffer of a request. Its length is 1 to 2 GiB less one.
#[repr(C)]
#[allow(missing_docs)]
pub struct mlx5rs_sge {
    pub address: u64,
    pub len: u32,
    pub lkey: u32,
}

/// The operands of an atomic operation.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct mlx5rs_atomic {
    /// The new value, or what is added.
    pub operand: u64,
    /// What the peer's word must hold to be swapped.
    pub expected: u64,
}

/// The receiver of a datagram.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct mlx5rs_datagram {
    pub ah: *const mlx5rs_ah,
    pub qp: u32,
    pub qkey: u32,
}

/// The start of an Ethernet frame, and what the card does to the frame.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct mlx5rs_frame_start {
    /// Bytes that are copied into the request. A ConnectX-4 needs 18, or else the whole frame.
    pub headers: *const u8,
    /// Their count, up to 128.
    pub len: u16,
    /// Cuts a TCP segment into frames with this much payload, unless it is 0.
    pub mss: u16,
    /// Fills in the IP and the TCP or UDP checksums.
    pub checksums: bool,
}

/// What only some operations take.
#[repr(C)]
#[allow(missing_docs)]
pub union mlx5rs_send_extra {
    pub atomic: mlx5rs_atomic,
    pub datagram: mlx5rs_datagram,
    pub frame: mlx5rs_frame_start,
    pub mr: *const mlx5rs_mr,
}

/// A send request. Fields that its operation does not name are ignored.
#[repr(C)]
pub struct mlx5rs_send {
    /// Comes back in its completion.
    pub id: u64,
    /// `count` of `struct mlx5rs_sge`, or with `MLX5RS_INLINE` bytes.
    pub data: *const c_void,
    /// The length of `data`.
    pub count: u32,
    /// `MLX5RS_OP_*`.
    pub operation: u8,
    /// `MLX5RS_SIGNALED` and the like.
    pub flags: u8,
    /// An address in the peer's memory.
    pub remote_address: u64,
    /// A key.
    pub rkey: u32,
    /// Immediate data, in the host's byte order.
    pub immediate: u32,
    /// What only some operations take.
    pub extra: mlx5rs_send_extra,
}

/// A receive request.
#[repr(C)]
pub struct mlx5rs_receive {
    /// Comes back in its completion.
    pub id: u64,
    /// The buffers for one message.
    pub buffers: *const mlx5rs_sge,
    /// Their count.
    pub count: u32,
}

/// # Safety
///
/// As for [`array()`].
#[inline(always)]
unsafe fn buffers<'a>(first: *const mlx5rs_sge, count: u32) -> Result<&'a [Sge], PostError> {
    // SAFETY: the caller's promise is passed on.
    let list = unsafe { array(first, count as usize) };
    let is_wrong = |it: &mlx5rs_sge| Sge::new(it.address, it.len, it.lkey).is_none();
    // Most lists have one entry, and the compiler then keeps that case apart to the end.
    if if let [only] = list { is_wrong(only) } else { list.iter().any(is_wrong) } {
        return Err(PostError::WrongData);
    }
    // SAFETY: the two types have one layout, and each entry is one that `Sge::new` takes.
    Ok(unsafe { core::slice::from_raw_parts(list.as_ptr().cast(), list.len()) })
}

impl mlx5rs_send {
    #[inline(always)]
    fn flags(&self) -> Result<SendFlags, PostError> {
        const fn flag(bits: usize, bit: u8, flag: SendFlags) -> SendFlags {
            if bits & bit as usize != 0 { flag } else { SendFlags::NONE }
        }
        /// What each combination of the known flags stands for.
        const FLAGS: [SendFlags; (MLX5RS_INLINE as usize) << 1] = {
            let mut table = [SendFlags::NONE; (MLX5RS_INLINE as usize) << 1];
            let (mut rest, mut bits): (&mut [SendFlags], _) = (&mut table, 0);
            while let [entry, later @ ..] = rest {
                *entry = flag(bits, MLX5RS_SIGNALED, SendFlags::SIGNALED)
                    .union(flag(bits, MLX5RS_SOLICITED, SendFlags::SOLICITED))
                    .union(flag(bits, MLX5RS_FENCE, SendFlags::FENCE));
                (rest, bits) = (later, bits + 1);
            }
            table
        };
        FLAGS.get(usize::from(self.flags)).copied().ok_or(PostError::WrongData)
    }

    /// Each caller that names its operation gets code for just that one.
    #[inline(always)]
    unsafe fn post_as(
        &self,
        operation: Operation<'_>,
        batch: &mut Sends<'_, Card>,
    ) -> Result<(), PostError> {
        let flags = self.flags()?;
        // SAFETY: the caller answers for the array and for the buffers.
        unsafe {
            if self.flags & MLX5RS_INLINE == 0 {
                batch.post_raw(self.id, operation, flags, buffers(self.data.cast(), self.count)?)
            } else {
                let bytes = array(self.data.cast(), self.count as usize);
                batch.post_inline(self.id, operation, flags, bytes)
            }
        }
    }

    #[inline(always)]
    fn remote(&self) -> Remote {
        Remote { address: self.remote_address, rkey: self.rkey }
    }

    #[inline(always)]
    unsafe fn post(&self, batch: &mut Sends<'_, Card>) -> Result<(), PostError> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match self.operation {
                MLX5RS_OP_WRITE => self.post_as(Operation::Write(self.remote()), batch),
                MLX5RS_OP_SEND => self.post_as(Operation::Send, batch),
                MLX5RS_OP_READ => self.post_as(Operation::Read(self.remote()), batch),
                _ => self.post_other(batch),
            }
        }
    }

    #[inline(always)]
    unsafe fn post_other(&self, batch: &mut Sends<'_, Card>) -> Result<(), PostError> {
        let (remote, immediate) = (self.remote(), self.immediate);
        // SAFETY: the caller has filled the part of `extra` that the operation names, and answers
        // for what that points to.
        unsafe {
            let operation = match self.operation {
                MLX5RS_OP_WRITE_IMMEDIATE => Operation::WriteImmediate(remote, immediate),
                MLX5RS_OP_SEND_IMMEDIATE => Operation::SendImmediate(immediate),
                MLX5RS_OP_SEND_INVALIDATE => Operation::SendInvalidate(self.rkey),
                MLX5RS_OP_COMPARE_SWAP => {
                    let mlx5rs_atomic { operand, expected } = self.extra.atomic;
                    Operation::CompareSwap { remote, expected, new: operand }
                }
                MLX5RS_OP_FETCH_ADD => Operation::FetchAdd(remote, self.extra.atomic.operand),
                MLX5RS_OP_SEND_TO | MLX5RS_OP_SEND_TO_IMMEDIATE => {
                    let mlx5rs_datagram { ah, qp, qkey } = self.extra.datagram;
                    let address = ah.as_ref().ok_or(PostError::WrongData)?.handle();
                    let immediate = (self.operation != MLX5RS_OP_SEND_TO).then_some(immediate);
                    Operation::SendTo(Datagram { address, qp, qkey }, immediate)
                }
                MLX5RS_OP_FRAME => {
                    let mlx5rs_frame_start { headers, len, mss, checksums } = self.extra.frame;
                    let (ip_checksum, transport_checksum) = (checksums, checksums);
                    let offloads = Offloads { ip_checksum, transport_checksum, mss, vlan: None };
                    Operation::Frame { headers: array(headers, len.into()), offloads }
                }
                MLX5RS_OP_REGISTER => {
                    return match self.extra.mr.as_ref().map(|mr| &mr.key) {
                        Some(Key::Fast(region)) => batch.register(self.id, self.flags()?, region),
                        _ => Err(PostError::WrongData),
                    };
                }
                MLX5RS_OP_INVALIDATE => return batch.invalidate(self.id, self.flags()?, self.rkey),
                _ => return Err(PostError::WrongOperation),
            };
            self.post_as(operation, batch)
        }
    }
}

/// Posts requests until one is refused.
#[inline(always)]
unsafe fn post_all<R>(
    first: *const R,
    count: u16,
    mut post: impl FnMut(&R) -> Result<(), PostError>,
) -> c_int {
    // SAFETY: the caller's promise is passed on.
    let requests = unsafe { array(first, count.into()) };
    for (posted, request) in requests.iter().enumerate() {
        if let Err(error) = post(request) {
            return if posted == 0 { refusal(error) } else { posted as c_int };
        }
    }
    requests.len() as c_int
}

#[cold]
fn refusal(error: PostError) -> c_int {
    errno(&Error::from(error))
}

/// Posts requests with one doorbell, and returns how many it took. If it takes none, the errno says
/// why the first was refused: ENOSPC if the queue is full. The card may use a request's buffers until
/// it has completed, or the QP was reset or destroyed. Never sleeps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5rs_qp_post_send(
    qp: &mut mlx5rs_qp,
    requests: *const mlx5rs_send,
    count: u16,
) -> c_int {
    // Nothing unwinds into C, and a drop for that case would keep the batch in memory.
    let mut batch = ManuallyDrop::new(qp.qp.sends().batch());
    // SAFETY: the caller answers for the requests and their buffers.
    let posted = unsafe {
        post_all(
            requests,
            count,
            #[inline(always)]
            |request| request.post(&mut batch),
        )
    };
    let _rung = ManuallyDrop::into_inner(batch);
    posted
}

/// The same for receive requests. Never sleeps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5rs_qp_post_receive(
    qp: &mut mlx5rs_qp,
    requests: *const mlx5rs_receive,
    count: u16,
) -> c_int {
    let Some(queue) = qp.qp.receives() else { return refusal(PostError::WrongOperation) };
    let mut batch = queue.batch();
    // SAFETY: the caller answers for the requests and their buffers.
    unsafe { post_all(requests, count, |it| batch.post_raw(it.id, buffers(it.buffers, it.count)?)) }
}

/// The same for a shared receive queue. Never sleeps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5rs_srq_post_receive(
    srq: &mut mlx5rs_srq,
    requests: *const mlx5rs_receive,
    count: u16,
) -> c_int {
    let mut batch = srq.srq.batch();
    // SAFETY: the caller answers for the requests and their buffers.
    unsafe { post_all(requests, count, |it| batch.post_raw(it.id, buffers(it.buffers, it.count)?)) }
}
