//! Our two kernel modules, held to the checks that the stock driver passes, and then mistreated.

mod driver;
mod features;
mod mistreat;
mod speed;
mod starve;
mod strict;

use std::thread;

use anyhow::{Result, anyhow, ensure};

use self::driver::Driver;
use super::programs::CARD;
use super::{Card, Guest, Lab, Machine, expect, linux, network};
use crate::kmod::{self, Kernel, Module};

/// Poisons, fences and checks every slab object, and records who holds each block of kmalloc's.
const SLAB_DEBUGGING: &str = "slab_debug=FZP;FZPU,kmalloc-*";
/// The taints that our modules give a kernel.
const OUT_OF_TREE: u64 = 1 << 12;
const UNSIGNED: u64 = 1 << 13;
const LOADING: &[&str] = &["loading out-of-tree module", "module verification failed"];

/// Which part to run.
#[derive(clap::Args)]
pub struct Options {
    /// Only this part [default: rust, shim and starve].
    only: Option<Part>,
    /// How often `speed` hands the cards to the drivers. With a multiple of 3, each has each equally.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// Check mlx5_rust.
    Rust,
    /// Check mlx5_shim.
    Shim,
    /// Fail the allocations of both.
    Starve,
    /// Measure both beside mlx5_core.
    Speed,
    /// Check both on a kernel with lockdep, kmemleak and DMA debugging, which is built first.
    Strict,
}

pub fn run(lab: &Lab, options: &Options) -> Result<()> {
    if options.only == Some(Part::Strict) {
        return strict::run(lab);
    }
    let wanted = |part| options.only.map_or(part != Part::Speed, |only| only == part);
    let tools = super::kernel_tools()?;
    lab.step("Building the modules");
    let build = |module, part| {
        let needed = [part, Part::Starve, Part::Speed].into_iter().any(wanted);
        let file = needed.then(|| kmod::build(module, &Kernel::Lab(&tools))).transpose()?;
        anyhow::Ok(file.map(|file| Driver::ours(module, file)))
    };
    let (rust, shim) = thread::scope(|scope| {
        let shim = scope.spawn(|| build(Module::Shim, Part::Shim));
        let rust = build(Module::Rust, Part::Rust)?;
        anyhow::Ok((rust, shim.join().map_err(|_| anyhow!("the build panicked"))??))
    })?;

    for (driver, part) in [(&rust, Part::Rust), (&shim, Part::Shim)] {
        if let Some(driver) = driver.as_ref().filter(|_| wanted(part)) {
            connectx6(lab, driver, Machine::new(), is_only_foreign)?;
        }
    }
    if let Some(driver) = rust.as_ref().filter(|_| wanted(Part::Rust)) {
        connectx4(lab, driver)?;
    }
    if let (Some(rust), Some(shim)) = (rust, shim) {
        let drivers = [Driver::stock(lab)?, rust, shim];
        if wanted(Part::Starve) {
            starve::run(lab, &tools, &drivers[1..])?;
        }
        if wanted(Part::Speed) {
            speed::run(lab, drivers, options.rounds as usize)?;
        }
    }
    Ok(())
}

/// What is asked of a guest once the module is unloaded.
type LastCheck = fn(&mut Guest) -> Result<()>;

fn is_only_foreign(guest: &mut Guest) -> Result<()> {
    expect("the kernel's taint", guest.taint()?, OUT_OF_TREE | UNSIGNED)
}

fn connectx6(lab: &Lab, driver: &Driver, machine: Machine, last: LastCheck) -> Result<()> {
    let name = &driver.name;
    let card = &lab.serve(name, &[])?;
    let machine = machine.vcpus(2).iommu().card(card).peer_of(card);
    let mut machine =
        lab.boot(name, &machine.kernel_argument("iommu=pt").kernel_argument(SLAB_DEBUGGING))?;
    let guest = &mut machine;
    driver.install(guest)?;
    network::start_peer(guest)?;

    lab.step(&format!("{name}: binding only to what it is handed"));
    features::consent(guest, driver)?;
    let unbound = driver.slab_blocks(guest)?;
    driver.start(guest, card)?;
    linux::identity(guest, name, "22.36.1010 (SIM_CX6DX)", "100000Mb/s")?;
    linux::exercise(lab, guest, card, "rx_csum_unnecessary")?;
    lab.step("Queues, filters and the RDMA self-test");
    features::queues(guest, card)?;
    features::filters(guest)?;
    features::self_test(guest, card, driver)?;
    guest.kernel_log()?.ensure_clean(&[LOADING, features::REFUSALS].concat())?;

    lab.step("20 loads and unloads");
    mistreat::reload(guest, card, driver)?;
    lab.step("Unbinding under traffic");
    confine(guest, card, driver)?;
    mistreat::unbind_under_traffic(guest, card, driver)?;
    guest.kernel_log()?.ensure_clean(&[LOADING, features::REFUSALS].concat())?;
    ensure!(driver.slab_blocks(guest)? > unbound, "slab debugging does not see the driver");
    lab.step("A card that dies under traffic");
    mistreat::kill_under_traffic(guest, card)?;

    mistreat::unbind_when_gone(guest, card, driver)?;
    driver.await_freed(guest, unbound)?;
    let allowed = [LOADING, features::REFUSALS, mistreat::OBITUARIES].concat();
    finish(machine, card, driver, &allowed, last)
}

/// Has the IOMMU let the card reach only what is mapped at that moment, so that DMA to anything that
/// the driver has given back is a violation. Under emulation that makes each packet many times slower.
fn confine(guest: &mut Guest, card: &Card, driver: &Driver) -> Result<()> {
    driver.unbind(guest, card)?;
    let domain = format!("/sys/bus/pci/devices/{CARD}/iommu_group/type");
    expect("the IOMMU's domain", guest.run(&format!("echo DMA > {domain}; cat {domain}"))?, "DMA")?;
    driver.start(guest, card)?;
    features::self_test(guest, card, driver)
}

/// This card needs headers inlined, and more of them once it trusts the DSCP.
fn connectx4(lab: &Lab, driver: &Driver) -> Result<()> {
    let card = &lab.serve("cx4lx", &["--profile", "cx4lx"])?;
    let mut guest = lab.boot("cx4lx", &Machine::new().card(card).peer_of(card))?;
    driver.install(&mut guest)?;
    network::start_peer(&mut guest)?;
    driver.load(&mut guest)?;
    driver.start(&mut guest, card)?;
    linux::identity(&mut guest, &driver.name, "14.12.1220 (MT_2430110027)", "25000Mb/s")?;
    network::vlan(&mut guest, card)?;
    network::transfer(&mut guest)?;
    finish(guest, card, driver, LOADING, is_only_foreign)
}

fn finish(
    mut guest: Guest,
    card: &Card,
    driver: &Driver,
    allowed: &[&str],
    last: LastCheck,
) -> Result<()> {
    guest.run(&format!("rmmod {}", driver.name))?;
    card.ensure_released()?;
    guest.kernel_log()?.ensure_clean(allowed)?;
    last(&mut guest)?;
    guest.shut_down()
}
