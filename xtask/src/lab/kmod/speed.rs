//! Our modules beside the stock driver, in one guest.
//!
//! A shared host's speed changes from second to second. So there are three identical cards, short
//! samples alternate between them, and only neighbouring samples are compared. The drivers move on
//! by one card with each round.

use std::fs;

use anyhow::Result;
use itertools::Itertools;
use object::{Object, ObjectSection, SectionFlags, elf};

use super::Driver;
use crate::lab::{Card, Guest, Lab, Machine};

const FIGURES: [&str; 5] = [
    "Probe to link up, ms",
    "TCP sent, Mbit/s",
    "TCP received, Mbit/s",
    "64-byte frames sent, 1/s",
    "64-byte frames received, 1/s",
];
/// The samples of each rate that a driver gives in a round.
const TURNS: usize = 6;

/// One sample of each driver.
type Turn = [f64; 3];

/// Prints each driver's medians, and the medians of their ratios to the first driver's samples.
pub fn run(lab: &Lab, drivers: [Driver; 3], rounds: usize) -> Result<()> {
    // An unoptimised card would set the rates, whatever the driver.
    let serve = |driver: &Driver| lab.serve_optimised(&format!("speed-{}", driver.name));
    let cards: Vec<_> = drivers.iter().map(serve).try_collect()?;
    let machine = cards.iter().fold(Machine::new(), |machine, it| machine.card(it).peer_of(it));
    let mut machine = lab.boot("speed", &machine)?;
    let guest = &mut machine;
    guest.run("modprobe -a virtio_net pktgen; ip netns add peer")?;
    for lane in 0..cards.len() {
        guest.run(&format!(
            "echo nobody > /sys/bus/pci/devices/{}/driver_override
             ip link set eth{lane} netns peer name peer{lane}
             ip -n peer address add {}/30 dev peer{lane}
             ip -n peer link set peer{lane} up",
            function(lane),
            addresses(lane)[1]
        ))?;
    }
    guest.run("modprobe mlx5_core")?;
    fs::write(guest.work().join("rates.py"), include_str!("../../../guest/rates.py"))?;
    for driver in &drivers[1..] {
        driver.install(guest)?;
        driver.load(guest)?;
    }

    let mut samples = FIGURES.map(|_| Vec::<Turn>::new());
    for round in 0..rounds {
        lab.step(&format!("Measuring, round {} of {rounds}", round + 1));
        let on_lanes = [0, 1, 2].map(|lane| &drivers[(lane + round) % 3]);
        for (samples, turns) in samples.iter_mut().zip(measure(guest, on_lanes)?) {
            let by_driver = |mut turn: Turn| {
                turn.rotate_right(round % 3);
                turn
            };
            samples.extend(turns.into_iter().map(by_driver));
        }
        cards.iter().try_for_each(Card::ensure_released)?;
    }

    println!("{:28}{}", "", drivers.iter().map(|it| format!("{:>28}", it.name)).join(""));
    FIGURES.iter().zip(&samples).for_each(|(name, turns)| print_row(name, turns));
    let [stock, rust, shim] = drivers.each_ref().map(loaded_kib);
    print_row("Code and data, KiB", &[[stock?, rust?, shim?]]);
    machine.shut_down()
}

/// Binds a driver to each lane's card, and returns the turns of each of the [`FIGURES`].
fn measure(guest: &mut Guest, drivers: [&Driver; 3]) -> Result<Vec<Vec<Turn>>> {
    let mut probes = Turn::default();
    for (lane, driver) in drivers.iter().enumerate() {
        probes[lane] = probe(guest, driver, lane)?;
        let [own, peer] = addresses(lane);
        guest.run(&format!(
            "ip address add {own}/30 dev eth{lane}
             until ping -c 1 -W 1 {peer}; do sleep 0.1; done"
        ))?;
    }
    let peers = (0..3).map(|lane| addresses(lane)[1].clone()).join(" ");
    let rates = guest.run(&format!("python3 rates.py {TURNS} {peers}"))?;
    for lane in 0..3 {
        guest.run(&format!("echo {0} > /sys/bus/pci/devices/{0}/driver/unbind", function(lane)))?;
    }
    Ok([vec![vec![probes]], serde_json::from_str(&rates)?].concat())
}

/// The PCI address of a lane's card.
fn function(lane: usize) -> String {
    format!("0000:{:02x}:00.0", lane + 1)
}

/// The IP addresses of a lane's card and of its peer.
fn addresses(lane: usize) -> [String; 2] {
    [1, 2].map(|host| format!("192.0.2.{}", 4 * lane + host))
}

/// Prints each driver's median, and that of its ratios with the range that holds the true one 95 times
/// in 100: by the sign test, within the square root of the count from the middle.
fn print_row(name: &str, turns: &[Turn]) {
    let (middle, reach) = (turns.len() / 2, turns.len().isqrt());
    let sorted =
        |of: &dyn Fn(&Turn) -> f64| turns.iter().map(of).sorted_by(f64::total_cmp).collect_vec();
    let mut cells = (0..3).map(|driver| {
        let (value, ratios) = (sorted(&|it| it[driver])[middle], sorted(&|it| it[driver] / it[0]));
        let outside = middle.saturating_sub(reach);
        let [low, ratio, high] = [outside, middle, turns.len() - 1 - outside].map(|at| ratios[at]);
        format!("{value:>9.0} {ratio:.2}x ({low:.2}-{high:.2})")
    });
    println!("{name:28}{}", cells.join(" "));
}

/// The size of the sections that the kernel loads.
fn loaded_kib(driver: &Driver) -> Result<f64> {
    let bytes = fs::read(&driver.file)?;
    let file = object::File::parse(&*bytes)?;
    let loaded = file.sections().filter(|section| {
        matches!(section.flags(), SectionFlags::Elf { sh_flags, .. } if sh_flags.contains(elf::SHF_ALLOC))
    });
    Ok(loaded.map(|section| section.size()).sum::<u64>() as f64 / 1024.0)
}

fn probe(guest: &mut Guest, driver: &Driver, lane: usize) -> Result<f64> {
    // `ip` is started beforehand, since under emulation that takes as long as a probe.
    let script = format!(
        "coproc ip -batch -
         echo link show lo >&${{COPROC[1]}}
         read -r <&${{COPROC[0]}}
         start=$EPOCHREALTIME
         {}
         echo link set eth{lane} up >&${{COPROC[1]}}
         until read -r carrier < /sys/class/net/eth{lane}/carrier && [ $carrier = 1 ]; do
             read -r -t 0.01 <&${{COPROC[0]}} || :
         done 2> /dev/null
         echo $((${{EPOCHREALTIME/./}} - ${{start/./}}))",
        driver.hand_over(&function(lane))
    );
    Ok(guest.run(&script)?.parse::<f64>()? / 1e3)
}
