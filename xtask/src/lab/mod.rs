//! Scenarios that run in a QEMU guest: see `docs/lab.md`.

mod card;
mod comparison;
mod differential;
mod ethernet;
mod fwctl;
mod guest;
mod kernel_log;
mod kmod;
mod linux;
mod machine;
mod network;
mod programs;
mod rdma;
mod root;
mod shell;

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use self::card::Card;
use self::guest::Guest;
use self::machine::Machine;
use self::root::Root;
use crate::cache;

/// What to run in the lab.
#[derive(clap::Subcommand)]
pub enum Scenario {
    /// Check that the stock mlx5_core and mlx5_ib accept the simulator, then run `differential`.
    Linux,
    /// Compare our driver's commands with the stock driver's, for the same requests.
    Differential,
    /// Run our Ethernet driver under vfio-pci, with Linux at the other end of the wire.
    Ethernet,
    /// Build our two kernel modules, and check them in a guest or measure them beside mlx5_core.
    Kmod(kmod::Options),
    /// Run the `mlx5` command through fwctl, on a card that the stock driver keeps.
    Fwctl,
    /// Run stock RDMA programs and rdma-core's tests on the simulator, and against Soft-RoCE.
    Rdma(rdma::Options),
    /// Measure the simulator: beside Soft-RoCE, idle, and at ten times the usual sizes.
    Speed(rdma::speed::Options),
    /// Get a prompt in a guest with the simulated card attached.
    Shell(shell::Options),
}

/// Runs `scenario`.
pub fn run(scenario: Scenario) -> Result<()> {
    match scenario {
        Scenario::Linux => {
            Lab::run("linux", |lab| linux::run(lab).and_then(|()| differential::run(lab)))
        }
        Scenario::Differential => Lab::run("differential", differential::run),
        Scenario::Ethernet => Lab::run("ethernet", ethernet::run),
        Scenario::Kmod(options) => Lab::run("kmod", |lab| kmod::run(lab, &options)),
        Scenario::Fwctl => Lab::run("fwctl", fwctl::run),
        Scenario::Rdma(options) => Lab::run("rdma", |lab| rdma::run(lab, &options)),
        Scenario::Speed(options) => Lab::run("speed", |lab| rdma::speed::run(lab, &options)),
        Scenario::Shell(options) => Lab::run("shell", |lab| shell::run(lab, &options)),
    }
}

/// What builds modules for the guest's kernel.
pub fn kernel_tools() -> Result<crate::kmod::Tools> {
    crate::kmod::Tools::get(&Root::get()?.kernel_release()?)
}

/// Fails unless `actual` is `expected`. `what` names the value.
fn expect<A: PartialEq<E> + Debug, E: Debug>(what: &str, actual: A, expected: E) -> Result<()> {
    ensure!(actual == expected, "{what} is {actual:?}, not {expected:?}");
    Ok(())
}

/// What every scenario starts from: the Debian root and a directory for logs.
pub struct Lab {
    root: Root,
    logs: PathBuf,
    started: Instant,
}

impl Lab {
    fn run(name: &str, scenario: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).parent();
        let lab = Self {
            root: Root::get()?,
            logs: workspace.context("no workspace")?.join("target/lab").join(name),
            started: Instant::now(),
        };
        cache::empty_dir(&lab.logs)?;
        let logs = lab.logs.display();
        scenario(&lab).with_context(|| format!("lab {name} failed; its logs are in {logs}"))?;
        lab.step(&format!("Done; the logs are in {logs}"));
        Ok(())
    }

    /// Shows progress.
    pub fn step(&self, text: &str) {
        eprintln!("[{:6.1} s] {text}", self.started.elapsed().as_secs_f32());
    }

    /// Serves a simulated card, with these `options` of `mlx5 sim serve`. `name` is the directory
    /// of its logs, which a guest may share.
    pub fn serve(&self, name: &str, options: &[&str]) -> Result<Card> {
        Card::serve(card::mlx5()?, self.logs.join(name), options)
    }

    /// Serves the default card from an optimised build, which it makes first.
    pub fn serve_optimised(&self, name: &str) -> Result<Card> {
        Card::serve(Command::new(programs::optimised("--bin=mlx5")?), self.logs.join(name), &[])
    }

    /// Boots `machine`. `name` is the directory of its logs.
    pub fn boot(&self, name: &str, machine: &Machine) -> Result<Guest> {
        self.step(&format!("Booting Linux {}", self.root.kernel_release()?));
        Guest::boot(&self.root, machine, self.logs.join(name))
    }
}
