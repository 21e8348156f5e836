//! Our modules beside the stock driver: one guest and one card, which each has in turn.

use std::fs;

use anyhow::{Context, Result};
use itertools::Itertools;
use object::{Object, ObjectSection, SectionFlags, elf};
use serde_json::Value;

use super::Driver;
use crate::lab::network::{self, IN_PEER, PEER};
use crate::lab::programs::CARD;
use crate::lab::{Card, Guest, Lab, Machine};

/// The length of each TCP transfer. iperf3 would time a count of bytes only to the whole second.
const SECONDS: u32 = 1;
/// The frames of each flood.
const FRAMES: u32 = 10_000;
/// The floods each way in a turn. A short one is more likely to have the host to itself.
const FLOODS: u32 = 3;

const FIGURES: [&str; 5] = [
    "Probe to link up, ms",
    "TCP sent, Mbit/s",
    "TCP received, Mbit/s",
    "64-byte frames sent, 1/s",
    "64-byte frames received, 1/s",
];

/// A driver's samples of each of the [`FIGURES`].
type Samples = [Vec<f64>; 5];

/// Prints each driver's best and median figures, and their ratios to those of the first.
pub fn run(lab: &Lab, drivers: [Driver; 3], rounds: u32) -> Result<()> {
    // An unoptimised card would set the rates, whatever the driver.
    let card = &lab.serve_optimised("speed")?;
    let mut machine = lab.boot("speed", &Machine::new().card(card).peer_of(card))?;
    let guest = &mut machine;
    network::start_peer(guest)?;
    guest.run(&format!(
        "echo nobody > /sys/bus/pci/devices/{CARD}/driver_override
         modprobe -a mlx5_core pktgen
         {IN_PEER} iperf3 --server --daemon"
    ))?;
    for driver in &drivers[1..] {
        driver.install(guest)?;
        driver.load(guest)?;
    }

    let mut samples = <[Samples; 3]>::default();
    for round in 0..rounds as usize {
        lab.step(&format!("Measuring, round {} of {rounds}", round + 1));
        // No driver is always the first.
        for index in (0..3).map(|turn| (turn + round) % 3) {
            measure(guest, card, &drivers[index], &mut samples[index])?;
        }
    }

    for [times, rates @ ..] in &mut samples {
        times.sort_by(f64::total_cmp);
        rates.iter_mut().for_each(|rates| rates.sort_by(|a, b| b.total_cmp(a)));
    }
    for (title, halves) in [("Best", 0), ("Median", 1)] {
        println!("{title:32}{}", drivers.iter().map(|it| format!("{:>20}", it.name)).join(""));
        for (figure, name) in FIGURES.iter().enumerate() {
            print_row(
                name,
                &samples.each_ref().map(|it| it[figure][it[figure].len() * halves / 2]),
            );
        }
    }
    print_row("Code and data, KiB", &drivers.iter().map(loaded_kib).collect::<Result<Vec<_>>>()?);
    machine.shut_down()
}

fn print_row(name: &str, values: &[f64]) {
    let mut cells = values.iter().map(|value| format!("{value:>12.0} ({:.2}x)", value / values[0]));
    println!("{name:32}{}", cells.join(""));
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

fn measure(guest: &mut Guest, card: &Card, driver: &Driver, samples: &mut Samples) -> Result<()> {
    let [probes, tcp_sent, tcp_received, frames_sent, frames_received] = samples;
    probes.push(probe(guest, driver)?);
    network::link_up(guest, card)?;
    tcp_sent.push(tcp_rate(guest, "")?);
    tcp_received.push(tcp_rate(guest, "--reverse")?);
    frames_sent.extend(frame_rates(guest, ["", "eth0"], [IN_PEER, "peer0"])?);
    frames_received.extend(frame_rates(guest, [IN_PEER, "peer0"], ["", "eth0"])?);
    driver.unbind(guest, card)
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

fn tcp_rate(guest: &mut Guest, direction: &str) -> Result<f64> {
    let report =
        guest.run(&format!("iperf3 --json --client {PEER} --time {SECONDS} {direction}"))?;
    let received = &serde_json::from_str::<Value>(&report)?["end"]["sum_received"];
    Ok(received["bits_per_second"].as_f64().context("iperf3 gave no rate")? / 1e6)
}

/// Floods with pktgen, and counts the frames that reach the other end's stack. Each end is the prefix
/// of commands in its namespace, and its interface. The IP address is nobody's, so nothing answers.
fn frame_rates(guest: &mut Guest, sender: [&str; 2], receiver: [&str; 2]) -> Result<Vec<f64>> {
    let ([in_sender, from], [in_receiver, to]) = (sender, receiver);
    let arrived = format!("{in_receiver} awk '/^Ip: [0-9]/ {{ print $4 }}' /proc/net/snmp");
    let before = guest.run(&format!(
        "{in_sender} bash -ec '
             cd /proc/net/pktgen
             echo rem_device_all > kpktgend_0
             echo add_device {from} > kpktgend_0
             for setting in \"count {FRAMES}\" \"pkt_size 60\" \"dst 198.18.0.1\" \"dst_mac $0\"; do
                 echo $setting > {from}
             done' $({in_receiver} cat /sys/class/net/{to}/address)
         {arrived}"
    ))?;
    let mut total: f64 = before.parse()?;
    let flood = |_| {
        let output = guest.run(&format!(
            "{in_sender} bash -ec '
                 cd /proc/net/pktgen
                 echo start > pgctrl
                 [[ $(< {from}) =~ OK:.([0-9]+) ]]
                 echo ${{BASH_REMATCH[1]}}'
             {arrived}"
        ))?;
        let (microseconds, after) = output.split_once('\n').context("pktgen gave no result")?;
        let before = std::mem::replace(&mut total, after.parse()?);
        Ok((total - before) * 1e6 / microseconds.parse::<f64>()?)
    };
    (0..FLOODS).map(flood).collect()
}
