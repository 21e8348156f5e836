//! The first seam: anything that carries a command to firmware, and the typed calls above it.

#![allow(unsafe_code)]

use mlx5_ifc::{
    Command, Layout, Opcode, Register, RegisterId, Status, access_register_in, access_register_out,
    mbox_in, mbox_out,
};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, Unaligned};

use crate::error::{Error, Refusal, Result};

/// Carries commands to firmware: bytes in, bytes out.
pub trait Backend {
    /// Runs the command in `input` and fills `output` with the reply. May sleep.
    ///
    /// A reply whose status is a refusal is still `Ok`; [`Commands`] looks at the status.
    ///
    /// # Safety
    ///
    /// A command can aim DMA anywhere. Any memory that this one lets the card reach must be fit
    /// for that until the card has given it up, and the command must not break the objects of
    /// other code.
    unsafe fn exec(&self, input: &[u8], output: &mut [u8]) -> Result<()>;
}

impl<B: Backend + ?Sized> Backend for &B {
    unsafe fn exec(&self, input: &[u8], output: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { B::exec(self, input, output) }
    }
}

/// The largest reply or register that a typed call keeps on the stack.
const STACK_LIMIT: usize = 320;

/// Typed and checked calls on any [`Backend`]. All of them may sleep.
///
/// The safe calls take every command that cannot change which memory the card reaches: queries,
/// the registers that `mlx5_ifc` declares, addresses, steering and the objects that have no ring.
/// They refuse the rest.
pub trait Commands: Backend {
    /// Runs a command and returns its reply.
    fn call<C: Command>(&self, request: &C) -> Result<C::Reply> {
        const { assert!(C::Reply::BYTES <= STACK_LIMIT, "use `call_bytes` for a large reply") };
        let mut reply = C::Reply::new_zeroed();
        self.call_bytes(request.as_bytes(), reply.as_mut_bytes())?;
        Ok(reply)
    }

    /// Runs a command whose input or reply is large or has a tail.
    fn call_bytes(&self, input: &[u8], output: &mut [u8]) -> Result<()> {
        check_harmless(input)?;
        // SAFETY: no harmless command carries a bus address or touches an object that has one.
        unsafe { self.call_unchecked(input, output) }
    }

    /// Runs any command, and turns a refusal into an error.
    ///
    /// # Safety
    ///
    /// As for [`Backend::exec`].
    unsafe fn call_unchecked(&self, input: &[u8], output: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.exec(input, output) }?;
        Summary::of(input)?.check(output)
    }

    /// Reads the register that the index fields of `register`, such as its port, select.
    fn read_register<R: Register>(&self, register: &mut R) -> Result<()> {
        access(RegisterAccess::Read, register, &|input, output| self.call_bytes(input, output))
    }

    /// Writes a register, and leaves the card's echo in `register`.
    fn write_register<R: Register>(&self, register: &mut R) -> Result<()> {
        access(RegisterAccess::Write, register, &|input, output| self.call_bytes(input, output))
    }

    /// Reads or writes a register that another crate declares.
    ///
    /// # Safety
    ///
    /// As for [`Backend::exec`]. A register that holds no memory key and resets nothing is fine.
    unsafe fn access_register_unchecked<R: Register>(
        &self,
        direction: RegisterAccess,
        register: &mut R,
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        access(direction, register, &|input, output| unsafe { self.call_unchecked(input, output) })
    }
}

impl<B: Backend + ?Sized> Commands for B {}

/// What ACCESS_REG does. The number is its `op_mod`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RegisterAccess {
    /// Sets the register, and echoes it.
    Write = 0,
    /// Gets it.
    Read = 1,
}

impl RegisterAccess {
    /// The start of its mailbox, which the register's bytes follow.
    #[inline]
    pub fn header(self, register: RegisterId) -> access_register_in {
        let mut header = access_register_in::request();
        header.set_op_mod(self as u16);
        header.set_register_id(register.0);
        header
    }
}

#[derive(FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
struct WithRegister<H, R>(H, R);

#[inline(never)]
fn access<R: Register>(
    direction: RegisterAccess,
    register: &mut R,
    call: &impl Fn(&[u8], &mut [u8]) -> Result<()>,
) -> Result<()> {
    const { assert!(R::BYTES <= STACK_LIMIT, "use `call_bytes` for a large register") };
    let request = WithRegister(direction.header(R::ID), *register);
    let mut reply = WithRegister::<access_register_out, R>::new_zeroed();
    call(request.as_bytes(), reply.as_mut_bytes())?;
    *register = reply.1;
    Ok(())
}

/// What an error has to say about a command once its input is gone.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Summary {
    pub command: Opcode,
    op_mod: u16,
    register: Option<RegisterId>,
}

impl Summary {
    pub fn of(input: &[u8]) -> Result<Self> {
        let header = mbox_in::view(input)?;
        let command = Opcode(header.opcode());
        let register = (command == Opcode::ACCESS_REG)
            .then_some(RegisterId(access_register_in::view(input)?.register_id()));
        Ok(Self { command, op_mod: header.op_mod(), register })
    }

    pub fn check(self, output: &[u8]) -> Result<()> {
        let reply = mbox_out::view(output)?;
        let Self { command, op_mod, register } = self;
        match Status(reply.status()) {
            Status::OK => Ok(()),
            status => {
                Err(Refusal { command, op_mod, register, status, syndrome: reply.syndrome() }
                    .into())
            }
        }
    }
}

pub(crate) fn check_harmless(input: &[u8]) -> Result<()> {
    use Opcode as O;
    let Summary { command, register, .. } = Summary::of(input)?;
    match command {
        // Some others, such as RESOURCE_DUMP, take a memory key and an address.
        O::ACCESS_REG if register.and_then(RegisterId::name).is_some() => Ok(()),
        O::NOP
        | O::QUERY_HCA_CAP
        | O::QUERY_ADAPTER
        | O::QUERY_ISSI
        | O::QUERY_PAGES
        | O::QUERY_SPECIAL_CONTEXTS
        | O::QUERY_EQ
        | O::QUERY_CQ
        | O::QUERY_QP
        | O::QUERY_SQ
        | O::QUERY_RQ
        | O::QUERY_RMP
        | O::QUERY_VPORT_STATE
        | O::QUERY_VPORT_COUNTER
        | O::QUERY_Q_COUNTER
        | O::QUERY_NIC_VPORT_CONTEXT
        | O::MODIFY_NIC_VPORT_CONTEXT
        | O::QUERY_HCA_VPORT_CONTEXT
        | O::QUERY_HCA_VPORT_GID
        | O::QUERY_HCA_VPORT_PKEY
        | O::QUERY_ROCE_ADDRESS
        | O::SET_ROCE_ADDRESS
        | O::SET_PP_RATE_LIMIT
        | O::SET_L2_TABLE_ENTRY
        | O::DELETE_L2_TABLE_ENTRY
        | O::ALLOC_UAR
        | O::DEALLOC_UAR
        | O::ALLOC_PD
        | O::DEALLOC_PD
        | O::ALLOC_Q_COUNTER
        | O::DEALLOC_Q_COUNTER
        | O::ALLOC_TRANSPORT_DOMAIN
        | O::DEALLOC_TRANSPORT_DOMAIN
        | O::CREATE_TIS
        | O::MODIFY_TIS
        | O::DESTROY_TIS
        | O::CREATE_TIR
        | O::MODIFY_TIR
        | O::DESTROY_TIR
        | O::CREATE_RQT
        | O::MODIFY_RQT
        | O::DESTROY_RQT
        | O::CREATE_FLOW_TABLE
        | O::MODIFY_FLOW_TABLE
        | O::DESTROY_FLOW_TABLE
        | O::SET_FLOW_TABLE_ROOT
        | O::CREATE_FLOW_GROUP
        | O::DESTROY_FLOW_GROUP
        | O::SET_FLOW_TABLE_ENTRY
        | O::DELETE_FLOW_TABLE_ENTRY => Ok(()),
        _ => Err(Error::Invalid("this command can aim DMA, so it needs `call_unchecked`")),
    }
}
