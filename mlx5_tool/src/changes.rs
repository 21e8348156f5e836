//! Every change that a command makes to a card's settings: made, or listed by `--dry-run`.

use anyhow::{Context, Result};
use mlx5_core::{Commands, RegisterAccess};
use mlx5_en::qos::{Dcbx, Plan, Qos, Request, Step};
use mlx5_ifc::shape::Shape;
use mlx5_ifc::{Layout, RegisterId, access_register_out};
use serde_json::{Value, json};

use crate::commands::fields;
use crate::fwctl::{Dcb, Location, Route, check_register};
use crate::output::note;
use crate::{Port, Report};

/// The bytes for one register.
#[derive(Clone, Debug)]
pub struct RegisterWrite {
    /// The register.
    pub register: RegisterId,
    /// Its layout.
    pub shape: &'static Shape,
    /// What it is to hold.
    pub bytes: Vec<u8>,
    /// The part of a QoS change that it is.
    pub step: Option<Step>,
}

pub(crate) fn writes_of(plan: &Plan<'_>) -> Result<Vec<RegisterWrite>> {
    let (mut writes, mut steps) = (Vec::new(), plan.steps().iter());
    plan.for_each_write(|register, bytes| {
        let (shape, step) =
            (register.shape().expect("a plan writes known registers"), steps.next());
        writes.push(RegisterWrite { register, shape, bytes: bytes.into(), step });
    })?;
    Ok(writes)
}

impl Port<'_> {
    /// Reads the register that the index fields in `bytes` select.
    pub(crate) fn read_register(self, register: RegisterId, bytes: &[u8]) -> Result<Vec<u8>> {
        self.access(register, RegisterAccess::Read, bytes)
    }

    pub(crate) fn write_register(self, write: &RegisterWrite) -> Result<()> {
        self.access(write.register, RegisterAccess::Write, &write.bytes).map(drop)
    }

    fn access(
        self,
        register: RegisterId,
        direction: RegisterAccess,
        bytes: &[u8],
    ) -> Result<Vec<u8>> {
        let header = direction.header(register);
        let mut reply = vec![0; access_register_out::BYTES + bytes.len()];
        // SAFETY: a register that `--ifc` brings may take a key and an address. The command has no
        // key of its own, so one that does is the user's own doing, as with a debugger.
        #[allow(unsafe_code)]
        unsafe { self.firmware.call_unchecked(&[header.as_ref(), bytes].concat(), &mut reply) }?;
        Ok(reply.split_off(access_register_out::BYTES))
    }
}

/// A checked QoS request, and the way that it takes to the card.
pub(crate) struct Changes<'a> {
    qos: Qos<'a>,
    request: &'a Request,
    plan: Plan<'a>,
    driver: Option<(Dcb, Route)>,
}

impl<'a> Changes<'a> {
    /// `driver` is where the stock driver has the card, if it must be kept in step. `extra` is the
    /// command's own write.
    pub fn new(
        qos: Qos<'a>,
        request: &'a Request,
        extra: Option<&RegisterWrite>,
        driver: Option<&Location>,
    ) -> Result<Self> {
        let plan = qos.plan(request).map_err(mlx5_en::qos::Failure::from)?;
        let Some(location) = driver else { return Ok(Self { qos, request, plan, driver: None }) };
        extra.map_or(Ok(()), |write| check_register(write.register))?;
        let dcb = match Dcb::open(&location.interfaces) {
            Err(_) if plan.steps().is_empty() => {
                return Ok(Self { qos, request, plan, driver: None });
            }
            dcb => dcb.context("cannot tell mlx5_core of the change (--direct does without)")?,
        };
        let route = Route::new(qos, request, &plan, &dcb.entries)?;
        if route.is_stale {
            note(format_args!(
                "warning: the driver of {} has another trust state or DSCP map than the card, and \
                 picks send queues by its own; `mlx5 qos --trust` puts that right",
                dcb.interface
            ));
        }
        Ok(Self { qos, request, plan, driver: Some((dcb, route)) })
    }

    pub fn apply(&self) -> Result<()> {
        match &self.driver {
            None => self.plan.apply(&mut ())?,
            Some((dcb, route)) => {
                // Planning again finds what is left, and anything that the driver did otherwise.
                let rest = || Ok(self.qos.apply(self.request, &mut ()).map(drop)?);
                route.follow(|call| dcb.call(call), rest)?;
            }
        }
        let negotiated =
            |step| matches!(step, Step::Class(_) | Step::Groups | Step::Shares | Step::Pause);
        if self.plan.steps().iter().any(negotiated) && self.qos.dcbx()? == Dcbx::Firmware {
            note("warning: DCBX is firmware controlled, so the switch may override PFC and ETS");
        }
        Ok(())
    }

    /// What [`apply`](Self::apply) and then `extra` would write.
    pub fn list(&self, extra: Option<RegisterWrite>) -> Result<Report> {
        let (mut text, mut json) = (String::new(), Vec::new());
        let writes = match &self.driver {
            None => writes_of(&self.plan)?,
            Some((Dcb { interface, .. }, route)) => {
                for call in route.calls() {
                    text += &format!("Would have the driver of {interface} {call}\n");
                    json.push(json!({ "interface": interface, "dcb": call.to_string() }));
                }
                route.writes.clone()
            }
        };
        for RegisterWrite { register, shape, bytes, step } in writes.into_iter().chain(extra) {
            let mut fields = fields::read(shape, &bytes);
            let name = register.name().unwrap_or(shape.name);
            json.push(json!({ "register": name, "id": register.0, "fields": fields }));
            if register == RegisterId::QPDPM {
                // The card heeds only the entries that have `e`.
                let all = fields.clone();
                fields.retain(|path, _| {
                    path.strip_suffix("prio").is_some_and(|entry| all[&format!("{entry}e")] == 1)
                });
            } else {
                fields.retain(|_, value| *value != 0);
            }
            let purpose = step.map(|step| format!(", for {step}")).unwrap_or_default();
            text +=
                &fields::list(&format!("Would write {name}({:#x}){purpose}", register.0), &fields);
        }
        text += if json.is_empty() {
            "Dry run: nothing to write.\n"
        } else {
            "Dry run: nothing was written.\n"
        };
        Ok(Report::record(text, json!({ "dry_run": true, "writes": Value::from(json) })))
    }
}
