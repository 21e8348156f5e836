//! Checks that any driver of the card's Linux interface must pass.
//!
//! The card is `eth0`. The other end of its wire is `peer0`, in the network namespace `peer`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use mlx5_sim::Trust;

use super::{Card, Guest, expect};

/// The card's address.
pub const ADDRESS: &str = "192.0.2.1";
/// The peer's.
pub const PEER: &str = "192.0.2.2";
/// Runs the command that follows it at the peer.
pub const IN_PEER: &str = "ip netns exec peer";

/// What an Ethernet header, a VLAN tag and the check sequence add to an MTU.
const FRAME_OVERHEAD: u16 = 22;

/// The `name: value` lines that a tool prints. Of two lines with one name, the first counts.
pub struct Properties(BTreeMap<String, String>);

impl Properties {
    /// Runs `command` in the guest.
    pub fn of(guest: &mut Guest, command: &str) -> Result<Self> {
        let output = guest.run(command)?;
        let pairs = output.lines().rev().filter_map(|line| line.split_once(':'));
        Ok(Self(pairs.map(|(name, value)| (name.trim().into(), value.trim().into())).collect()))
    }

    fn get(&self, name: &str) -> Result<&str> {
        Ok(self.0.get(name).with_context(|| format!("the output has no `{name}`"))?)
    }

    /// The value of a counter.
    pub fn number(&self, name: &str) -> Result<u64> {
        Ok(self.get(name)?.parse()?)
    }

    /// Fails unless each name has its value.
    pub fn expect(&self, values: &[(&str, &str)]) -> Result<()> {
        values.iter().try_for_each(|&(name, value)| expect(name, self.get(name)?, value))
    }
}

/// Moves the virtio-net interface to its namespace and brings it up.
pub fn start_peer(guest: &mut Guest) -> Result<()> {
    let name = guest.run("modprobe virtio_net; ls /sys/bus/virtio/drivers/virtio_net/*/net")?;
    make_peer(guest, &name)
}

/// [`start_peer`] for any other interface.
pub fn make_peer(guest: &mut Guest, interface: &str) -> Result<()> {
    let script = format!(
        "ip netns add peer
         ip link set {interface} netns peer name peer0
         ip -n peer address add {PEER}/24 dev peer0
         ip -n peer link set peer0 up"
    );
    guest.run(&script).map(drop)
}

/// Brings the card's interface up, and pings the peer.
pub fn link_up(guest: &mut Guest, card: &Card) -> Result<()> {
    guest.run(&format!("ip address add {ADDRESS}/24 dev eth0; ip link set eth0 up"))?;
    wait_for_carrier(guest)?;
    ensure!(card.state()?.link_up, "Linux has a carrier, but the card's link is down");
    ping(guest, "", PEER)
}

/// Waits until both ends of the wire have a carrier.
pub fn wait_for_carrier(guest: &mut Guest) -> Result<()> {
    guest
        .run(
            "until ip link show eth0 | grep -qE 'LOWER_UP.*state (UP|UNKNOWN)'; do sleep 0.05; done
        until ip -n peer link show peer0 | grep -q LOWER_UP; do sleep 0.05; done",
        )
        .map(drop)
}

/// How many echoes each check asks for.
pub const PINGS: u64 = 5;

/// Has the peer ping the card.
pub fn ping_from_peer(guest: &mut Guest) -> Result<()> {
    echo(guest, IN_PEER, ADDRESS)
}

fn ping(guest: &mut Guest, options: &str, address: &str) -> Result<()> {
    echo(guest, "", &format!("{options} {address}"))
}

/// Fails unless every echo comes back once and intact. `place` is empty, or [`IN_PEER`].
fn echo(guest: &mut Guest, place: &str, arguments: &str) -> Result<()> {
    // Once it has had one reply, ping ignores -W, and waits only two round trips for the last.
    let output = guest.run(&format!(
        "replies() {{ {place} nstat -asz IcmpInEchoReps | awk '/^Icmp/ {{ print $2 }}'; }}
         before=$(replies)
         for _ in {{1..{PINGS}}}; do {place} ping {arguments} -c 1 -W 10; done
         echo \"replies: $(($(replies) - before))\""
    ))?;
    let once_each = output.ends_with(&format!("replies: {PINGS}"));
    ensure!(once_each && !output.contains("wrong data"), "ping said:\n{output}");
    Ok(())
}

/// Sends jumbo frames, then returns to the usual MTU.
pub fn change_mtu(guest: &mut Guest, card: &Card) -> Result<()> {
    const IP_AND_ICMP_HEADERS: u16 = 28;
    for mtu in [9000, 1500] {
        guest.run(&format!("ip link set eth0 mtu {mtu}; ip -n peer link set peer0 mtu {mtu}"))?;
        wait_for_carrier(guest)?;
        expect("the port's MTU", card.state()?.port.mtu, mtu + FRAME_OVERHEAD)?;
        ping(guest, &format!("-M do -s {}", mtu - IP_AND_ICMP_HEADERS), PEER)?;
    }
    Ok(())
}

/// Pings over a VLAN whose tags carry priority 6, which the port must be trusting.
pub fn vlan(guest: &mut Guest, card: &Card) -> Result<()> {
    guest.run(
        "modprobe 8021q
         ip link add link eth0 name vlan7 type vlan id 7
         ip -n peer link add link peer0 name vlan7 type vlan id 7 egress-qos-map 0:6
         ip address add 198.51.100.1/24 dev vlan7
         ip -n peer address add 198.51.100.2/24 dev vlan7
         ip link set vlan7 up
         ip -n peer link set vlan7 up",
    )?;
    ping(guest, "", "198.51.100.2")?;
    guest.run("ip link delete vlan7; ip -n peer link delete vlan7")?;
    let frames = card.state()?.counters.priorities[6].rx.frames;
    ensure!(frames >= PINGS, "priority 6 received {frames} frames");
    Ok(())
}

/// Sends 20 MB of random bytes over TCP in each direction, and compares their checksums.
pub fn transfer(guest: &mut Guest) -> Result<()> {
    let sent = guest.run("head -c 20000000 /dev/urandom | tee /tmp/sent | sha256sum")?;
    for (sender, receiver, address) in [("", IN_PEER, PEER), (IN_PEER, "", ADDRESS)] {
        let received = guest.run(&format!(
            "{receiver} socat -u -b 65536 TCP-LISTEN:5001,reuseaddr CREATE:/tmp/received &
             {sender} socat -u -b 65536 OPEN:/tmp/sent TCP:{address}:5001,retry=200,interval=0.1
             wait $!
             sha256sum < /tmp/received
             rm /tmp/received"
        ))?;
        expect(&format!("the checksum at {address}"), &received, &sent)?;
        // Retransmission would hide a checksum that the card got wrong now and then.
        let errors = guest.run(&format!(
            "{receiver} nstat -asz TcpInCsumErrors IpExtInCsumErrors | awk '{{n += $2}} END {{print n}}'"
        ))?;
        expect(&format!("the number of bad checksums at {address}"), errors, "0")?;
    }
    guest.run("rm /tmp/sent").map(drop)
}

/// Pings with a DSCP, and gives the frames that the card sent and received on `priority`.
pub fn frames_on(guest: &mut Guest, card: &Card, dscp: u8, priority: usize) -> Result<[u64; 2]> {
    let before = card.state()?.counters.priorities[priority];
    ping(guest, &format!("-Q {}", dscp << 2), PEER)?;
    let after = card.state()?.counters.priorities[priority];
    Ok([after.tx.frames - before.tx.frames, after.rx.frames - before.rx.frames])
}

/// Maps DSCPs with `dcb app`, and checks on which priority the card counts their packets.
pub fn dscp(guest: &mut Guest, card: &Card) -> Result<()> {
    expect("the trust state", card.state()?.port.trust, Trust::Pcp)?;
    expect(
        "DSCP 26's frames on priority 3 under PCP trust",
        frames_on(guest, card, 26, 3)?,
        [0; 2],
    )?;

    // A new card has DSCP 26 on priority 3 already, but not DSCP 10 on 5.
    guest.run("dcb app add dev eth0 dscp-prio 26:3 10:5")?;
    wait_for_carrier(guest)?;
    let port = card.state()?.port;
    expect("the trust state", port.trust, Trust::Dscp)?;
    for (dscp, priority) in [(26, 3), (10, 5)] {
        expect(&format!("DSCP {dscp}'s priority"), port.dscp_to_prio[usize::from(dscp)], priority)?;
        let frames = frames_on(guest, card, dscp, priority.into())?;
        expect(&format!("DSCP {dscp}'s frames on priority {priority}"), frames, [PINGS; 2])?;
    }
    Ok(())
}

/// Sets PFC, ETS and rate limits with `dcb`, and checks them in the card and as read back.
///
/// `dcb maxrate` hands the kernel bytes per second where it expects kbit/s, so `bps` means kbit/s.
pub fn scheduling(guest: &mut Guest, card: &Card) -> Result<()> {
    guest.run(
        "dcb pfc set dev eth0 prio-pfc all:off 3:on 5:on
         dcb ets set dev eth0 prio-tc 0:0 1:0 2:0 3:1 4:2 5:2 6:3 7:3 \
             tc-tsa all:strict 0:ets 1:ets tc-bw all:0 0:30 1:70
         dcb maxrate set dev eth0 tc-maxrate 1:2500000bps 2:40000000bps",
    )?;
    expect_scheduling(guest, card)
}

/// Fails unless the card and `dcb` have what [`scheduling`] sets, and the link works.
pub fn expect_scheduling(guest: &mut Guest, card: &Card) -> Result<()> {
    let port = card.state()?.port;
    expect("the PFC priorities", [port.pfc_tx, port.pfc_rx], [0b10_1000; 2])?;
    expect("the classes of the priorities", port.prio_to_tc, [0, 0, 0, 1, 2, 2, 3, 3])?;
    let classes = port.classes;
    expect("the classes' groups", classes.map(|class| class.group), [0, 0, 1, 2, 3, 4, 5, 6])?;
    expect("the ETS shares", [classes[0].share, classes[1].share], [30, 70])?;
    let limits = classes.map(|class| class.max_kbps().unwrap_or(0));
    expect("the classes' limits", limits, [0, 2_500_000, 40_000_000, 0, 0, 0, 0, 0])?;
    expect_scheduling_shown(guest)?;
    wait_for_carrier(guest)?;
    ping(guest, "", PEER)
}

/// Fails unless `dcb` shows the PFC and the limits that [`scheduling`] sets.
pub fn expect_scheduling_shown(guest: &mut Guest) -> Result<()> {
    let pfc = guest.run("dcb pfc show dev eth0 prio-pfc")?;
    expect("dcb's PFC", pfc, "prio-pfc 0:off 1:off 2:off 3:on 4:off 5:on 6:off 7:off")?;
    let limits = guest.run("dcb --json maxrate show dev eth0")?;
    expect("dcb's limits", limits, r#"{"tc_maxrate":[0,2500000,40000000,0,0,0,0,0]}"#)
}

/// Sets interrupt moderation with `ethtool -C`, and looks for it in the card's CQs.
pub fn coalescing(guest: &mut Guest, card: &Card) -> Result<()> {
    guest.run(
        "ethtool -C eth0 adaptive-rx off adaptive-tx off rx-usecs 37 rx-frames 11 \
             tx-usecs 53 tx-frames 19",
    )?;
    let cqs = card.state()?.cqs;
    for moderation in [(37, 11), (53, 19)] {
        let found = cqs.iter().any(|cq| (cq.period, cq.max_count) == moderation);
        ensure!(found, "no CQ has the period and count {moderation:?}: {cqs:#?}");
    }
    Properties::of(guest, "ethtool -c eth0")?.expect(&[("rx-usecs", "37"), ("tx-frames", "19")])?;
    // A lone packet now gets through only if the period ends.
    ping(guest, "", PEER)
}
