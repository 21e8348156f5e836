//! Failing each place at which a module asks the kernel for memory, with `guest/starve.c`.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, bail, ensure};
use object::{Object, ObjectSymbol};

use super::{Driver, LOADING, SLAB_DEBUGGING};
use crate::kmod::Tools;
use crate::lab::guest::TIMEOUT;
use crate::lab::network::{self, ADDRESS, IN_PEER, PEER};
use crate::lab::programs::CARD;
use crate::lab::{Card, Guest, Lab, Machine};
use crate::process;

/// What the name of each stand-in starts with.
const PREFIX: &str = "starve_";
/// Far more than two for each place.
const MOST_ATTEMPTS: u32 = 200;
/// What the kernel and the drivers say meanwhile.
const COMPLAINTS: &[&str] =
    &["symbol version for starve_", "failed with error -12", "out of memory"];
/// Places that only some traffic reaches: a function, and its caller.
const RARE_PLACES: &[(&str, &str)] =
    &[("__kmalloc_noprof", "post_skb"), ("__kmalloc_noprof", "update_filter")];

pub fn run(lab: &Lab, tools: &Tools, drivers: &[Driver]) -> Result<()> {
    let directory = tempfile::tempdir()?;
    fs::write(directory.path().join("starve.c"), include_str!("../../../guest/starve.c"))?;
    fs::write(directory.path().join("Kbuild"), "obj-m := starve.o\n")?;
    process::output(&mut tools.make(directory.path())?)?;
    let stand_ins = Driver { name: "starve".into(), file: directory.path().join("starve.ko") };

    let card = &lab.serve("starved", &[])?;
    let machine = Machine::new().vcpus(2).card(card).peer_of(card);
    let mut machine = lab.boot("starved", &machine.kernel_argument(SLAB_DEBUGGING))?;
    let guest = &mut machine;
    network::start_peer(guest)?;
    guest.run(&format!("{IN_PEER} iperf3 --server --daemon"))?;
    stand_ins.install(guest)?;
    for driver in drivers {
        lab.step(&format!("{}: failing each place that allocates", driver.name));
        let file = directory.path().join(&driver.name);
        let functions = redirect(&driver.file, &stand_ins.file, &file)?;
        let driver = Driver { name: driver.name.clone(), file };
        guest.run("dmesg --clear")?;
        stand_ins.load(guest)?;
        live(guest, card, &driver)?;
        guest.run(&format!("rmmod {} starve", driver.name))?;

        let log = guest.kernel_log()?;
        log.ensure_clean(&[LOADING, COMPLAINTS].concat())?;
        let failures = log.messages.iter().filter_map(|it| it.text.strip_prefix("starved "));
        let places = BTreeSet::from_iter(failures.filter_map(|it| it.split_once(" at ")));
        for function in &functions {
            ensure!(places.iter().any(|place| place.0 == function), "{function} never failed");
        }
        for (function, caller) in RARE_PLACES {
            let is_it = |place: &(&str, &str)| place.0 == *function && place.1.starts_with(caller);
            ensure!(places.iter().any(is_it), "{function} never failed in {caller}");
        }
        println!("{} places that call {} functions have failed", places.len(), functions.len());
    }
    machine.shut_down()
}

/// Copies `module`, with its imports renamed to those of `stand_ins`, and returns their old names.
fn redirect(module: &Path, stand_ins: &Path, copy: &Path) -> Result<BTreeSet<String>> {
    let symbols = |path: &Path, undefined: bool| {
        let bytes = fs::read(path)?;
        let file = object::File::parse(&*bytes)?;
        let symbols = file.symbols().filter(|it| it.is_undefined() == undefined);
        anyhow::Ok(BTreeSet::from_iter(symbols.filter_map(|it| it.name().ok().map(String::from))))
    };
    let (mut functions, offered) = (symbols(module, true)?, symbols(stand_ins, false)?);
    functions.retain(|name| offered.contains(&format!("{PREFIX}{name}")));
    let renames = functions.iter().map(|name| format!("--redefine-sym={name}={PREFIX}{name}"));
    process::run(Command::new("objcopy").args(renames).args([module, copy]))?;
    Ok(functions)
}

/// Binds the driver, brings its interface up and carries traffic, however often each fails first.
fn live(guest: &mut Guest, card: &Card, driver: &Driver) -> Result<()> {
    driver.install(guest)?;
    driver.load(guest)?;
    let unbound = driver.slab_blocks(guest)?;
    insist(guest, &driver.hand_over(CARD), || card.ensure_released())?;
    insist(guest, "ip link set eth0 up", || card.ensure_content())?;
    // A segment of a file's pages has many fragments, whose addresses need a block of their own.
    guest.run(&format!(
        "ip address add {ADDRESS}/24 dev eth0
         ping -c 10 -i 0.1 -w 60 {PEER}
         iperf3 --client {PEER} --zerocopy --bytes 4M
         ip maddress add 01:00:5e:00:00:07 dev eth0"
    ))?;
    network::ping_from_peer(guest)?;
    ensure!(driver.slab_blocks(guest)? > unbound, "slab debugging does not see the driver");
    driver.unbind(guest, card)?;
    driver.await_freed(guest, unbound)
}

/// Repeats `script` while it fails for want of memory, and runs `check` after each failure.
fn insist(guest: &mut Guest, script: &str, check: impl Fn() -> Result<()>) -> Result<()> {
    for _ in 0..MOST_ATTEMPTS {
        let output = guest.try_run(script, TIMEOUT)?;
        if output.status == 0 {
            return Ok(());
        }
        ensure!(output.stderr.contains("Cannot allocate memory"), "`{script}` gave {output:#?}");
        check()?;
    }
    bail!("`{script}` never succeeded")
}
