//! Registers and QoS, on a card that the driver runs or on one that the host does.

use core::ffi::{c_int, c_void};
use core::mem::MaybeUninit;
use core::ptr::NonNull;

use mlx5_core::heap::Boxed;
use mlx5_core::ifc::{
    Layout, RegisterId, Status, access_register_in, access_register_out, mbox_out,
};
use mlx5_core::{Backend, Commands, Control, Device, Error, Firmware, RegisterAccess, Result};
use mlx5_en::qos::{Failure, Qos};
use mlx5_nic::c::{errno, from_errno, give, mlx5rs_qos, take};

use crate::Card;
use crate::host::{Services, mlx5rs_host};
use crate::nic::mlx5rs_device;

/// Runs the command in `in`, fills `out` with the reply, and returns 0 or a negative errno, as
/// Linux's and FreeBSD's `mlx5_cmd_exec` do. For a command that firmware refused, either will do.
pub type mlx5rs_exec = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        r#in: *const c_void,
        in_len: usize,
        out: *mut c_void,
        out_len: usize,
    ) -> c_int,
>;

struct Exec(mlx5rs_exec, *mut c_void);

impl Backend for Exec {
    unsafe fn exec(&self, input: &[u8], output: &mut [u8]) -> Result<()> {
        let exec = self.0.ok_or(Error::Invalid("the host needs `exec`"))?;
        output.fill(0);
        let (request, reply) = (input.as_ptr().cast(), output.as_mut_ptr().cast());
        // SAFETY: both buffers last for the call, and the caller answers for the command.
        let status = unsafe { exec(self.1, request, input.len(), reply, output.len()) };
        // Firmware's own words say more than the host's errno for them.
        let refused =
            mbox_out::view(output).is_ok_and(|reply| Status(reply.status()) != Status::OK);
        if refused { Ok(()) } else { from_errno(status) }
    }
}

enum Source {
    Host(Control<Exec, Services>),
    Driver(Device<Card>),
}

/// A card's registers, QoS settings and capabilities. Any thread may use it, but the host lets only
/// one change of a port's QoS settings run at a time.
pub struct mlx5rs_control {
    source: Source,
    pub(crate) services: Services,
}

impl mlx5rs_control {
    pub(crate) fn firmware(&self) -> &dyn Firmware {
        match &self.source {
            Source::Host(control) => control,
            Source::Driver(device) => device,
        }
    }

    pub(crate) fn qos(&self) -> Qos<'_> {
        Qos::new(self.firmware())
    }

    pub(crate) fn changed(&self, outcome: Result<(), Failure>) -> c_int {
        outcome.map_or_else(|failure| self.services.fail(&failure, errno(&failure.cause)), |()| 0)
    }

    /// Sends `data` with ACCESS_REG, and replaces it with the reply.
    unsafe fn access(
        &self,
        direction: RegisterAccess,
        id: u16,
        data: *mut c_void,
        len: usize,
    ) -> Result<()> {
        const HEADER: usize = access_register_in::BYTES;
        const { assert!(HEADER == access_register_out::BYTES) };
        Error::check_range("the length of a register", len as u64, 4, 1 << 16)?;
        if len % 4 != 0 {
            return Err(Error::Invalid("a register is a whole number of 32-bit words"));
        }
        let mailbox = || Boxed::<[u8], _>::filled(len.wrapping_add(HEADER), self.services);
        let (mut input, mut output) = (mailbox()?, mailbox()?);
        *access_register_in::view_mut(&mut input)? = direction.header(RegisterId(id));
        // SAFETY: `data` has `len` bytes, and so has the mailbox after its header.
        unsafe { input.as_mut_ptr().add(HEADER).copy_from_nonoverlapping(data.cast(), len) };
        // SAFETY: the caller answers for what the register does.
        unsafe { self.firmware().call_unchecked(&input, &mut output) }?;
        // SAFETY: `data` has `len` bytes, and so has the reply after its header.
        unsafe { output.as_ptr().add(HEADER).copy_to_nonoverlapping(data.cast(), len) };
        Ok(())
    }
}

/// Takes control of a card that the host has brought up, and reads its capabilities. No command
/// that is sent through `exec` makes an object or lets the card reach memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5rs_control_open(
    host: &'static mlx5rs_host,
    exec: mlx5rs_exec,
    context: *mut c_void,
    control: &mut MaybeUninit<*mut mlx5rs_control>,
) -> c_int {
    let services = Services(host);
    services.run(|| {
        services.check()?;
        let source = Source::Host(Control::new(Exec(exec, context), services)?);
        give(mlx5rs_control { source, services }, services, control)
    })
}

/// The same for a card that the driver runs.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5rs_control_open_device(
    device: &mlx5rs_device,
    control: &mut MaybeUninit<*mut mlx5rs_control>,
) -> c_int {
    let (source, services) = (Source::Driver(device.0.device()), device.0.allocator());
    services.run(|| give(mlx5rs_control { source, services }, services, control))
}

/// Frees the handle. The card keeps its settings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5rs_control_close(control: NonNull<mlx5rs_control>) {
    // SAFETY: this call ends the handle.
    drop(unsafe { take(control, |it| it.services) });
}

/// Reads register `id` into `data`, whose index fields, such as the port, say which one is meant.
/// `len` is a multiple of 4, up to 65,536.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5rs_register_read(
    control: &mlx5rs_control,
    id: u16,
    data: *mut c_void,
    len: usize,
) -> c_int {
    // SAFETY: the caller's promise is passed on.
    control.services.run(|| unsafe { control.access(RegisterAccess::Read, id, data, len) })
}

/// Writes register `id`, and leaves the card's echo in `data`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5rs_register_write(
    control: &mlx5rs_control,
    id: u16,
    data: *mut c_void,
    len: usize,
) -> c_int {
    // SAFETY: the caller's promise is passed on.
    control.services.run(|| unsafe { control.access(RegisterAccess::Write, id, data, len) })
}

/// Reads the `selected` QoS settings, and zeroes the others.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5rs_qos_get(
    control: &mlx5rs_control,
    selected: u32,
    qos: &mut MaybeUninit<mlx5rs_qos>,
) -> c_int {
    control.services.run(|| qos.write(mlx5rs_qos::EMPTY).read(control.qos(), selected))
}

/// Writes those of the `selected` settings that differ. If a write fails the earlier ones are undone,
/// and the log names any that could not be.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5rs_qos_set(
    control: &mlx5rs_control,
    selected: u32,
    qos: &mlx5rs_qos,
) -> c_int {
    control.changed(qos.write(control.qos(), selected))
}
