//! What our modules do beyond the checks that they share with the stock driver.

use anyhow::{Result, ensure};
use mlx5_ifc::{Layout, Opcode, init2rtr_qp_in};
use mlx5_sim::Trust;

use super::Driver;
use crate::lab::guest::TIMEOUT;
use crate::lab::network::{self, ADDRESS, IN_PEER, PEER, Properties};
use crate::lab::programs::CARD;
use crate::lab::{Card, Guest, expect};

/// What the driver logs when these checks ask for something wrong.
pub const REFUSALS: &[&str] = &["this is not an mlx5 card", "the delay of an interrupt must be"];

/// Loads the driver, which must leave the card alone, and refuse a function of another kind.
pub fn consent(guest: &mut Guest, driver: &Driver) -> Result<()> {
    const ISA_BRIDGE: &str = "0000:00:1f.0";
    driver.load(guest)?;
    guest
        .run(&format!("echo {CARD} > /sys/bus/pci/drivers_probe; test ! -e /sys/class/net/eth0"))?;
    expect(
        "the module's aliases",
        guest.run(&format!("modinfo -F alias /run/{}.ko", driver.name))?,
        "",
    )?;
    refused(guest, &driver.hand_over(ISA_BRIDGE), "No such device")?;
    guest.run(&format!("echo > /sys/bus/pci/devices/{ISA_BRIDGE}/driver_override")).map(drop)
}

fn refused(guest: &mut Guest, command: &str, reason: &str) -> Result<()> {
    let output = guest.try_run(command, TIMEOUT)?;
    ensure!(
        output.status != 0 && output.stderr.contains(reason),
        "`{command}` should have failed with {reason:?}, but gave {output:#?}"
    );
    Ok(())
}

/// Flows spread over both channels, and the queues can be made anew while the interface is up.
pub fn queues(guest: &mut Guest, card: &Card) -> Result<()> {
    let counts = |guest: &mut Guest| {
        let shown = Properties::of(guest, "ethtool -S eth0")?;
        let names = ["rx0_packets", "rx1_packets", "tx0_packets", "tx1_packets"];
        names.into_iter().map(|name| shown.number(name)).collect::<Result<Vec<_>>>()
    };
    let before = counts(guest)?;
    let flows = |to| format!("for port in {{7000..7039}}; do echo > /dev/udp/{to}/$port; done");
    guest.run(&format!("{}; {IN_PEER} bash -c '{}'", flows(PEER), flows(ADDRESS)))?;
    network::ping_from_peer(guest)?;
    let after = counts(guest)?;
    let all_used = before.iter().zip(&after).all(|(before, after)| after > before);
    ensure!(all_used, "a queue carried none of 40 flows: from {before:?} to {after:?}");

    resize_under_traffic(guest)?;
    for (change, send_queues) in
        [("-L eth0 combined 1", 1), ("-G eth0 rx 100 tx 64", 1), ("-L eth0 combined 2", 2)]
    {
        guest.run(&format!("ethtool {change}"))?;
        expect("the card's send queues", card.state()?.sqs.len(), send_queues)?;
        network::ping_from_peer(guest)?;
    }
    // Bursts that are longer than the small queues, in frames with many fragments.
    guest.run(&format!(
        "{IN_PEER} iperf3 --server --one-off --daemon
         until iperf3 --client {PEER} --zerocopy --bytes 4M; do sleep 0.2; done
         ethtool -G eth0 rx 1024 tx 1024"
    ))?;

    refused(guest, "ethtool -C eth0 rx-usecs 5000", "out of range")?;
    refused(guest, "ethtool -C eth0 adaptive-rx on", "no adaptive moderation")?;
    Properties::of(guest, "ethtool -c eth0")?.expect(&[("rx-usecs", "37")])?;
    guest.run("ethtool -K eth0 rxvlan off")?;
    ensure!(!card.state()?.rqs.iter().any(|queue| queue.strips_vlan), "a queue still strips tags");
    guest.run("ethtool -K eth0 rxvlan on; ip link set eth0 down")?;
    expect("the send queues of an interface that is down", card.state()?.sqs.len(), 0)?;
    guest.run("ip link set eth0 up")?;
    network::wait_for_carrier(guest)?;
    network::ping_from_peer(guest)
}

/// The driver drops none of the frames that are sent while its queues are made anew.
fn resize_under_traffic(guest: &mut Guest) -> Result<()> {
    guest.run(&format!(
        "sent() {{ cat /sys/class/net/eth0/statistics/tx_packets; }}
         socat -u -b 64 OPEN:/dev/zero UDP-SENDTO:{PEER}:9 &> /dev/null &
         for size in 256 512 1024; do
             before=$(sent)
             until (($(sent) > before + 100)); do sleep 0.05; done
             ethtool -G eth0 tx $size
         done
         kill $!"
    ))?;
    Properties::of(guest, "ethtool -S eth0")?.expect(&[("tx_queue_dropped", "0")])
}

/// A second unicast address and a multicast group both reach the interface.
pub fn filters(guest: &mut Guest) -> Result<()> {
    guest.run(&format!(
        "modprobe macvlan
         ip link add link eth0 name second address 02:00:00:00:00:77 type macvlan
         ip address add 203.0.113.1/24 dev second
         ip address add 2001:db8::1/64 dev second nodad
         ip -n peer address add 203.0.113.2/24 dev peer0
         ip -n peer address add 2001:db8::2/64 dev peer0 nodad
         ip -n peer neighbour add 203.0.113.1 lladdr 02:00:00:00:00:77 dev peer0
         ip link set second up
         {IN_PEER} ping -c 1 -w 20 203.0.113.1
         {IN_PEER} ping -c 1 -w 20 2001:db8::1
         ip -d link show eth0 | grep -F 'promiscuity 0 '
         ip link delete second"
    ))?;
    Ok(())
}

/// Runs the self-test, and holds its report to the commands that the card saw.
pub fn self_test(guest: &mut Guest, card: &Card, driver: &Driver) -> Result<()> {
    let file = format!("/sys/kernel/debug/{}-{CARD}/rdma_self_test", driver.name);
    expect("the trust state", card.state()?.port.trust, Trust::Dscp)?;
    let objects = card.state()?.objects;
    for (traffic_class, dscp, priority) in [(106, 26, 3), (40, 10, 5)] {
        let mut report = String::new();
        let commands = card.record(|| {
            guest.run(&format!("echo {traffic_class} > {file}; cat {file}")).map(|it| report = it)
        })?;
        let expected = format!(
            "passed: 65536 bytes written, read and sent over RC; \
             traffic class {traffic_class}, DSCP {dscp}, priority {priority}"
        );
        expect("the self-test's report", report, expected)?;
        let inputs = commands.iter().map(|command| &command.payload);
        let paths = inputs.filter(|input| Opcode::of(input) == Some(Opcode::INIT2RTR_QP));
        let marks =
            paths.map(|input| Ok(init2rtr_qp_in::view(input)?.qpc().primary_address_path().dscp()));
        expect("the DSCPs of the QPs", marks.collect::<Result<Vec<_>>>()?, [dscp; 2])?;
    }
    refused(guest, &format!("echo 256 > {file}"), "out of range")?;

    expect("the card's objects after the self-test", card.state()?.objects, objects)?;
    card.ensure_content()
}
