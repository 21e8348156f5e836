//! Both modules on a kernel with the checks that Debian's lacks: see `guest/strict.config`.

use anyhow::{Result, ensure};

use super::{Driver, OUT_OF_TREE, connectx6};
use crate::kmod::{self, Kernel, Module, Tools};
use crate::lab::network::Properties;
use crate::lab::{Guest, Lab, Machine, expect};

const CONFIG: &str = include_str!("../../../guest/strict.config");

pub fn run(lab: &Lab) -> Result<()> {
    let tools = Tools::with_own_kernel(&lab.root.kernel_release()?, CONFIG)?;
    let machine = Machine::new().kernel(tools.objects().join("vmlinux"));
    for module in [Module::Rust, Module::Shim] {
        let driver = Driver::ours(module, kmod::build(module, &Kernel::Lab(&tools))?);
        connectx6(lab, &driver, machine.clone(), verdicts)?;
    }
    Ok(())
}

/// The other checks complain in the kernel's log. Each may turn itself off, so none may have.
fn verdicts(guest: &mut Guest) -> Result<()> {
    Properties::of(guest, "cat /proc/lockdep_stats")?.expect(&[("debug_locks", "1")])?;
    let disabled = guest.run("cat /sys/kernel/debug/dma-api/disabled")?;
    expect("whether the DMA checks are off", disabled, "N")?;
    // A block is reported once it is five seconds old, and has not changed between two scans.
    let leaks = guest.run(
        "cd /sys/kernel/debug; sleep 6; echo scan > kmemleak; echo scan > kmemleak; cat kmemleak",
    )?;
    ensure!(leaks.is_empty(), "kmemleak found:\n{leaks}");
    expect("the kernel's taint", guest.taint()?, OUT_OF_TREE)
}
