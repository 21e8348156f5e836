"""Measures the interfaces eth0, eth1 and eth2 in turn, with no process started between samples.

Usage: rates.py TURNS PEER_ADDRESS...

Each ethN is cabled to peerN in the namespace `peer`. Prints JSON: for TCP sent and received, and then
for small frames sent and received, a list of each turn's rates.
"""

import json
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TRANSFER = bytes(8 << 20)
FRAMES = 10_000
NET = Path("/proc/thread-self/net")

turns, *peers = sys.argv[1:]
lanes = range(len(peers))
namespaces = {"eth": open("/proc/self/ns/net"), "peer": open("/run/netns/peer")}


def enter(end):
    os.setns(namespaces[end], os.CLONE_NEWNET)


def tcp(lane, sender, receiver):
    """Returns a function that times a transfer on one lasting connection, in Mbit/s."""
    enter("peer")
    listener = socket.create_server((peers[lane], 0))
    enter("eth")
    ends = {"eth": socket.create_connection(listener.getsockname()), "peer": listener.accept()[0]}
    enter(sender)
    Path("/proc/sys/net/ipv4/tcp_slow_start_after_idle").write_text("0")
    thread, sink = ThreadPoolExecutor(1), bytearray(len(TRANSFER))

    def sample():
        start = time.perf_counter()
        sending = thread.submit(ends[sender].sendall, TRANSFER)
        assert ends[receiver].recv_into(sink, flags=socket.MSG_WAITALL) == len(sink)
        seconds = time.perf_counter() - start
        sending.result()
        return len(sink) * 8e-6 / seconds

    return sample


def frames(lane, sender, receiver):
    """Returns a function that floods with pktgen, and gives the frames a second that reach the other
    end's IP layer. Their address is nobody's, so nothing answers."""

    def pktgen(file, command):
        (NET / "pktgen" / file).write_text(command + "\n")

    def arrived():
        enter(receiver)
        return int((NET / "snmp").read_text().splitlines()[1].split()[3])

    enter(receiver)
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as link:
        link.bind((f"{receiver}{lane}", 0))
        mac = link.getsockname()[4].hex(":")
    device = f"{sender}{lane}"

    def sample():
        before = arrived()
        enter(sender)
        pktgen("kpktgend_0", f"add_device {device}")
        for setting in [f"count {FRAMES}", "pkt_size 60", "dst 198.18.0.1", f"dst_mac {mac}"]:
            pktgen(device, setting)
        pktgen("pgctrl", "start")
        microseconds = (NET / "pktgen" / device).read_text().split("OK: ")[1].split("(")[0]
        pktgen("kpktgend_0", "rem_device_all")
        count = arrived() - before
        assert count > 0, "no frame arrived"
        return count * 1e6 / int(microseconds)

    return sample


def measure(kind, ends):
    samplers = [kind(lane, *ends) for lane in lanes]
    rates = []
    for turn in range(1 + int(turns)):
        # No lane is always the first.
        found = {lane: samplers[lane]() for lane in sorted(lanes, key=lambda it: (it - turn) % len(lanes))}
        rates.append([found[lane] for lane in lanes])
    # The first turn warms up the emulator and the connections.
    return rates[1:]


directions = [("eth", "peer"), ("peer", "eth")]
print(json.dumps([measure(kind, ends) for kind in [tcp, frames] for ends in directions]))
