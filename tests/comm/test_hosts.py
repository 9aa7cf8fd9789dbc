"""Three hosts with two ranks each, in network namespaces, and the bytes that pass between them."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.jobs import ROOT

NBYTES = 24_000_000
HEADER_BYTES = 66  # Ethernet, IPv4, and TCP with timestamps
SEGMENT_BYTES = 1448  # what an MTU of 1500 leaves
# What leaves each host, as a multiple of the array.
LEAVING = {
    "ring": [5 / 3] * 3,
    "hierarchical": [4 / 3] * 3,
    "torus": [4 / 3] * 3,
    "linear": [8 / 3] * 3,
}
SENT_BY_ALL = {
    "ring": 10,
    "hierarchical": 10,
    "torus": 10,
    "linear": 10,
    "tree": 10,
    "butterfly": 12,
}


def on_the_wire():
    """The bytes and the packets that this host has sent, and the segments that TCP sent again."""
    sent = Path("/proc/net/dev").read_text().partition("eth0:")[2].split()
    names, tcp = map(str.split, re.findall(r"Tcp: (.*)", Path("/proc/net/snmp").read_text()))
    return int(sent[8]), int(sent[9]), int(tcp[names.index("RetransSegs")])


def count_bytes(comm):
    x, counts = np.arange(NBYTES // 8) + comm.rank, {}
    for algorithm in SENT_BY_ALL:
        comm.barrier().wait()
        before = on_the_wire()
        comm.barrier().wait()
        operation = comm.all_reduce(x, algorithm=algorithm)
        assert (operation.wait() == 6 * np.arange(NBYTES // 8) + 15).all()
        comm.barrier().wait()
        nbytes, packets, repeats = np.subtract(on_the_wire(), before)
        nbytes -= SEGMENT_BYTES * repeats  # A busy machine delays packets, which looks like a loss.
        counts[algorithm] = operation.bytes_sent, nbytes - HEADER_BYTES * packets
    return counts


def test_bytes_on_the_wire_match_the_formulas(jobs, network):
    counts = jobs.run(count_bytes, [2, 2, 2], hosts=network(3))
    for algorithm, share in SENT_BY_ALL.items():
        assert sum(own[algorithm][0] for own in counts.values()) == share * NBYTES
    left = {name: [counts[rank][name][1] / NBYTES for rank in (0, 2, 4)] for name in LEAVING}
    for algorithm, shares in LEAVING.items():
        assert left[algorithm] == pytest.approx(shares, rel=0.03)
    assert max(left["hierarchical"]) < min(left["ring"])


def test_three_hosts_train_the_digits_example(jobs, network):
    hosts, job = network(3), jobs._new_job([ROOT / "examples/digits.py", "--epochs", 6])
    first = f"[{hosts[0].address6}]:29500"
    job.script = ["--devices", "cpu,cpu", *job.script]  # Or each rank would load CuPy to find none.
    for host in hosts[1:]:
        job.add_node(2, "--join", first, host=host)
    job.add_node(2, "--listen", first, "--min-ranks", 6, host=hosts[0])
    assert job.exit_code() == 0, job.output
    assert re.search(r"epoch 6/6 .* ranks 6", job.output)
    assert float(re.search(r"\[0\] test accuracy ([\d.]+)%", job.output)[1]) >= 90
    assert all(host.traffic().sent > 10_000_000 for host in hosts)
