//! A driver in the guest: loading it, and handing it the card.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::kmod::Module;
use crate::lab::programs::CARD;
use crate::lab::{Card, Guest, Lab, network};
use crate::process;

/// A kernel module that can drive the card.
pub struct Driver {
    pub name: String,
    /// Its file on the host.
    pub file: PathBuf,
}

impl Driver {
    pub fn ours(module: Module, file: PathBuf) -> Self {
        Self { name: module.name(), file }
    }

    /// Linux's own.
    pub fn stock(lab: &Lab) -> Result<Self> {
        let file = lab.root.module_files(&["mlx5_core"])?.pop().context("no mlx5_core")?;
        Ok(Self { name: "mlx5_core".into(), file })
    }

    /// Copies one of ours into the guest, without its debugging information.
    pub fn install(&self, guest: &mut Guest) -> Result<()> {
        let copy = guest.work().join(&self.name).with_extension("ko");
        fs::copy(&self.file, &copy)?;
        process::run(Command::new("strip").arg("--strip-debug").arg(copy))?;
        guest.run(&format!("mv {}.ko /run", self.name)).map(drop)
    }

    /// The command that loads one of ours.
    pub fn insmod(&self) -> String {
        format!("insmod /run/{}.ko", self.name)
    }

    pub fn load(&self, guest: &mut Guest) -> Result<()> {
        guest.run(&self.insmod()).map(drop)
    }

    /// The commands with which a user hands `function` to the driver.
    pub fn hand_over(&self, function: &str) -> String {
        let name = &self.name;
        format!(
            "echo {name} > /sys/bus/pci/devices/{function}/driver_override
             echo {function} > /sys/bus/pci/drivers/{name}/bind"
        )
    }

    /// Hands it the card, and pings through it.
    pub fn start(&self, guest: &mut Guest, card: &Card) -> Result<()> {
        guest.run(&self.hand_over(CARD))?;
        network::link_up(guest, card)
    }

    /// Takes the card away, which must then hold nothing.
    pub fn unbind(&self, guest: &mut Guest, card: &Card) -> Result<()> {
        guest.run(&format!("echo {CARD} > /sys/bus/pci/drivers/{}/unbind", self.name))?;
        card.ensure_released()
    }

    /// Waits until it has no more than `most` [blocks](Self::slab_blocks). The kernel frees some of
    /// them after a grace period, and a page pool after a second.
    pub fn await_freed(&self, guest: &mut Guest, most: u64) -> Result<()> {
        process::poll("the driver's memory to be freed", Duration::from_secs(30), || {
            Ok((self.slab_blocks(guest)? <= most).then_some(()))
        })
    }

    /// How many of kmalloc's blocks the driver has allocated itself and not freed. One that a module
    /// left behind when it was unloaded has an address in place of its caller's name.
    pub fn slab_blocks(&self, guest: &mut Guest) -> Result<u64> {
        let script = format!(
            "cat /sys/kernel/debug/slab/kmalloc-*/alloc_traces |
             awk '$1 ~ /^[0-9]+$/ && ($3 == \"[{}]\" || $2 ~ /^0x/) {{ n += $1 }} END {{ print n + 0 }}'",
            self.name
        );
        Ok(guest.run(&script)?.parse()?)
    }
}
