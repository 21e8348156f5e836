//! Our modules beside the stock driver, in one guest.
//!
//! A shared host's speed changes from second to second. So each driver keeps one of three identical
//! cards, short samples alternate between them, and only neighbouring samples are compared.

use std::fs;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use object::{Object, ObjectSection, SectionFlags, elf};
use serde_json::Value;

use super::Driver;
use crate::lab::network::IN_PEER;
use crate::lab::programs::CARD;
use crate::lab::{Guest, Lab, Machine};

/// The length of each TCP transfer. iperf3 would time a count of bytes only to the whole second.
const SECONDS: u32 = 1;
/// The frames of each flood.
const FRAMES: u32 = 10_000;
/// Floods are short, so each round has several.
const FLOODS: usize = 3;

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
    guest.run(&format!("modprobe mlx5_core; {IN_PEER} iperf3 --server --daemon"))?;
    for driver in &drivers[1..] {
        driver.install(guest)?;
        driver.load(guest)?;
    }

    lab.step("Measuring");
    println!("{:32}{}", "", drivers.iter().map(|it| format!("{:>20}", it.name)).join(""));
    compare("Probe to link up, ms", rounds, |lane| {
        let milliseconds = probe(guest, &drivers[lane])?;
        drivers[lane].unbind(guest, &cards[0]).map(|()| milliseconds)
    })?;
    for (lane, driver) in drivers.iter().enumerate() {
        let [own, peer] = addresses(lane);
        guest.run(&format!(
            "{}
             ip address add {own}/30 dev eth{lane}
             ip link set eth{lane} up
             until ping -c 1 -W 1 {peer}; do sleep 0.1; done",
            driver.hand_over(&function(lane))
        ))?;
    }
    compare("TCP sent, Mbit/s", rounds, |lane| tcp_rate(guest, lane, ""))?;
    compare("TCP received, Mbit/s", rounds, |lane| tcp_rate(guest, lane, "--reverse"))?;
    let (own, peer) = (["", "eth"], [IN_PEER, "peer"]);
    for (name, ends) in [("sent", [own, peer]), ("received", [peer, own])] {
        let name = format!("64-byte frames {name}, 1/s");
        compare(&name, FLOODS * rounds, |lane| frame_rate(guest, lane, ends))?;
    }
    compare("Code and data, KiB", 1, |lane| loaded_kib(&drivers[lane]))?;
    machine.shut_down()
}

/// The PCI address of a lane's card.
fn function(lane: usize) -> String {
    format!("0000:{:02x}:00.0", lane + 1)
}

/// The IP addresses of a lane's card and of its peer.
fn addresses(lane: usize) -> [String; 2] {
    [1, 2].map(|host| format!("192.0.2.{}", 4 * lane + host))
}

/// Samples the three lanes in turn, and prints a row.
fn compare(name: &str, turns: usize, mut sample: impl FnMut(usize) -> Result<f64>) -> Result<()> {
    let mut samples = vec![[0.0; 3]; turns];
    for (turn, samples) in samples.iter_mut().enumerate() {
        // No driver is always the first.
        for lane in (turn..turn + 3).map(|lane| lane % 3) {
            samples[lane] = sample(lane)?;
        }
    }
    let median = |of: &dyn Fn(&[f64; 3]) -> f64| {
        samples.iter().map(of).sorted_by(f64::total_cmp).collect_vec()[turns / 2]
    };
    let mut cells = (0..3).map(|lane| {
        format!("{:>12.0} ({:.2}x)", median(&|it| it[lane]), median(&|it| it[lane] / it[0]))
    });
    println!("{name:32}{}", cells.join(""));
    Ok(())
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

fn probe(guest: &mut Guest, driver: &Driver) -> Result<f64> {
    // `ip` is started beforehand, since under emulation that takes as long as a probe.
    let script = format!(
        "coproc ip -batch -
         echo link show lo >&${{COPROC[1]}}
         read -r <&${{COPROC[0]}}
         start=$EPOCHREALTIME
         {}
         echo link set eth0 up >&${{COPROC[1]}}
         until read -r carrier < /sys/class/net/eth0/carrier && [ $carrier = 1 ]; do
             read -r -t 0.01 <&${{COPROC[0]}} || :
         done 2> /dev/null
         echo $((${{EPOCHREALTIME/./}} - ${{start/./}}))",
        driver.hand_over(CARD)
    );
    Ok(guest.run(&script)?.parse::<f64>()? / 1e3)
}

fn tcp_rate(guest: &mut Guest, lane: usize, direction: &str) -> Result<f64> {
    let [_, peer] = addresses(lane);
    let report =
        guest.run(&format!("iperf3 --json --client {peer} --time {SECONDS} {direction}"))?;
    let received = &serde_json::from_str::<Value>(&report)?["end"]["sum_received"];
    Ok(received["bits_per_second"].as_f64().context("iperf3 gave no rate")? / 1e6)
}

/// Floods with pktgen, and counts the frames that reach the other end's stack. Each end is the prefix
/// of commands in its namespace, and that of its interfaces' names. The IP address is nobody's, so
/// nothing answers.
fn frame_rate(guest: &mut Guest, lane: usize, ends: [[&str; 2]; 2]) -> Result<f64> {
    let [[in_sender, from], [in_receiver, to]] = ends;
    let arrived = format!("{in_receiver} awk '/^Ip: [0-9]/ {{ print $4 }}' /proc/net/snmp");
    let output = guest.run(&format!(
        "{arrived}
         {in_sender} bash -ec '
             cd /proc/net/pktgen
             echo rem_device_all > kpktgend_0
             echo add_device {from}{lane} > kpktgend_0
             for setting in \"count {FRAMES}\" \"pkt_size 60\" \"dst 198.18.0.1\" \"dst_mac $0\"; do
                 echo $setting > {from}{lane}
             done
             echo start > pgctrl
             [[ $(< {from}{lane}) =~ OK:.([0-9]+) ]]
             echo ${{BASH_REMATCH[1]}}' $({in_receiver} cat /sys/class/net/{to}{lane}/address)
         {arrived}"
    ))?;
    let numbers: Vec<f64> = output.lines().map(str::parse).try_collect()?;
    let (before, microseconds, after) =
        numbers.into_iter().collect_tuple().context("pktgen gave no result")?;
    ensure!(after > before, "no frame of the flood arrived");
    Ok((after - before) * 1e6 / microseconds)
}
