"""Hosts for tests and benchmarks: network namespaces, on a bridge in one more namespace.

Nothing here touches the machine's own network. A namespace has no name in the file system, and
lasts as long as a process that waits on our pipe, so even a killed test leaves none behind.
"""

import contextlib
import functools
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

TOOLS = {"ip": "iproute2", "tc": "iproute2", "unshare": "util-linux", "nsenter": "util-linux"}
FAULT_TOOLS = {"nft": "nftables", "ss": "iproute2"}  # for `drop` and `reset`
MAX_HOSTS = 250
LINK = "eth0"


class Traffic(NamedTuple):
    sent: int
    received: int


@functools.cache
def why_unavailable(with_faults=False):
    """The reason why this machine cannot make hosts, if there is one."""
    if os.geteuid() != 0:
        return "network namespaces need root"
    for tool, package in (TOOLS | FAULT_TOOLS if with_faults else TOOLS).items():
        if shutil.which(tool) is None:
            return f"network namespaces need `{tool}`, from {package}"
    trial = subprocess.run(["unshare", "--net", "true"], capture_output=True, text=True)
    return f"network namespaces are refused: {trial.stderr.strip()}" if trial.returncode else None


class Namespace:
    """`prefix` goes before a command to run it here. The command keeps the process id."""

    def __init__(self, stack):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = ["unshare", "--net", "sh", "-c", "echo ready; exec cat"]
        holder = stack.enter_context(subprocess.Popen(command, start_new_session=True, **pipes))
        stack.callback(holder.kill)
        # Any earlier, its namespace would still be the machine's own.
        if holder.stdout.readline() != b"ready\n":
            raise RuntimeError(why_unavailable() or "unshare failed")
        self.pid = holder.pid
        self.prefix = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def configure(self, tool, *lines):
        self._run([tool, "-batch", "-"], lines)

    def _run(self, command, lines=()):
        text = "".join(f"{line}\n" for line in lines)
        done = subprocess.run([*self.prefix, *command], input=text, text=True, capture_output=True)
        if done.returncode:
            raise RuntimeError(f"{command} failed on {lines}: {done.stderr}")
        return done.stdout


class Host(Namespace):
    """It has loopback, and one link with `address` and `address6`."""

    def __init__(self, stack, switch, number):
        super().__init__(stack)
        self.address, self.address6 = f"10.77.0.{number + 1}", f"fd77::{number + 1}"
        self._switch, self._port = switch, f"port{number}"
        switch.configure(
            "ip",
            f"link add {self._port} type veth peer name {LINK} netns {self.pid}",
            f"link set {self._port} master switch up",
        )
        lines = ["link set lo up", f"link set {LINK} up", f"addr add {self.address}/24 dev {LINK}"]
        if Path("/proc/net/if_inet6").exists():
            lines.append(f"addr add {self.address6}/64 dev {LINK} nodad")
        self.configure("ip", *lines)

    def shape(self, bits_per_second, queue_ms=20):
        """Limit the link in each direction. A packet that would wait longer is dropped."""
        burst = max(128 * 1024, int(bits_per_second / 8 / 500))  # 2 ms, or two large segments
        bucket = f"root tbf rate {int(bits_per_second)}bit burst {burst} latency {queue_ms}ms"
        self.configure("tc", f"qdisc replace dev {LINK} {bucket}")
        self._switch.configure("tc", f"qdisc replace dev {self._port} {bucket}")

    def unplug(self):
        """Drop all packets in silence, as a distant fault would."""
        self._switch.configure("ip", f"link set {self._port} nomaster")

    def plug(self):
        self._switch.configure("ip", f"link set {self._port} master switch")

    def drop(self, senders, port=None):
        """Have this host's firewall lose what these hosts send, or send to one port, until `heal`.

        Packets are lost only on arrival: a sender's kernel would notice, and not back off.
        """
        addresses = ", ".join(sender.address for sender in senders)
        only = "" if port is None else f"tcp dport {port}"
        lines = [
            "add table ip faults",
            "add chain ip faults inward { type filter hook input priority 0; }",
            f"add rule ip faults inward ip saddr {{ {addresses} }} {only} drop",
        ]
        self._run(["nft", "-f", "-"], lines)

    def heal(self):
        self._run(["nft", "-f", "-"], ["add table ip faults", "flush table ip faults"])

    def reset(self, port):
        """Abort the connections with other hosts that have this port at an end. Says how many."""
        which = f"src {self.address} and ( sport = {port} or dport = {port} )".split()
        return len(self._run(["ss", "-KHnt", "state", "established", *which]).splitlines())

    def traffic(self):
        """The bytes that have crossed the link, headers included."""
        table = Path(f"/proc/{self.pid}/net/dev").read_text()
        counters = table.partition(f"{LINK}:")[2].split()
        return Traffic(sent=int(counters[8]), received=int(counters[0]))

    def resent(self, to):
        """The bytes that TCP has sent to that host again, on connections that are still open.

        No packet is lost here, but a busy machine reorders and delays them, which looks the same.
        """
        table = self._run(["ss", "-Hnti", "dst", to.address])
        return sum(map(int, re.findall(r"bytes_retrans:(\d+)", table)))


@contextlib.contextmanager
def network(count):
    """Yields a list of that many hosts, which reach each other and nothing else."""
    assert count <= MAX_HOSTS
    with contextlib.ExitStack() as stack:
        switch = Namespace(stack)
        switch.configure("ip", "link add switch type bridge", "link set switch up")
        yield [Host(stack, switch, number) for number in range(count)]
