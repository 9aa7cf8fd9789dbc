"""The soak's job as the nemesis sees it: a node on each host, and what their ranks report."""

import contextlib
import math
import os
import secrets
import signal
import subprocess
import time
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from tests.etcd import Etcd
from tests.jobs import ACTORCOMM, ROOT
from tests.soak import history
from tests.soak.checker import has_committed

CONTROL_PORT, PAYLOAD_PORT = 29500, 29501
PATIENCE_S = 60
POLL_S = 0.02
# A node does not outlive the soak, even if it is frozen and the soak is killed.
TETHER = ["setpriv", "--pdeathsig", "KILL"]


class Plan(NamedTuple):
    ranks: tuple[int, ...]  # on each host
    on_failure: str
    failure_timeout: float = 2.0
    has_etcd: bool = False
    floor: int = 1  # --min-ranks
    lingering: float = 0.0  # the share of partitions that last until the minority has given up

    def __str__(self):
        words = [f"{'+'.join(map(str, self.ranks))} ranks", self.on_failure]
        words += ["etcd"] * self.has_etcd + [f"at least {self.floor}"] * (self.floor > 1)
        return ", ".join(words)


@dataclass(eq=False)
class Rank:
    who: str
    site: "Site"
    process: psutil.Process
    step: dict | None = None  # its newest
    actors_killed: int = 0
    end: str | None = None

    @property
    def is_alive(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return self.process.is_running() and self.process.status() != psutil.STATUS_ZOMBIE
        return False

    def send_signal(self, number):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.send_signal(number)


@dataclass(eq=False)
class Site:
    number: int
    host: object
    size: int
    node: subprocess.Popen | None = None
    is_due_to_end: bool = False


class Fleet:
    """With etcd, the last of the `hosts` is the server's."""

    def __init__(self, folder, plan, hosts):
        self.etcd = Etcd(folder / "etcd", hosts[-1]) if plan.has_etcd else None
        self.folder, self.plan, self.hosts = folder, plan, hosts
        self.sites = [Site(number, hosts[number], size) for number, size in enumerate(plan.ranks)]
        self.records, self.committed = [], {"step": -1, "members": []}  # the newest such step
        self._ranks, self._reader = {}, history.Reader(folder)
        (folder / "tmp").mkdir()
        self._environment = os.environ | {
            "PYTHONPATH": str(ROOT),
            "ACTORCOMM_SECRET": secrets.token_hex(32),
            "OPENBLAS_NUM_THREADS": "1",
            "MALLOC_MMAP_THRESHOLD_": "131072",  # Or freed arrays would blur the memory's trend.
            "TMPDIR": str(folder / "tmp"),
        }

    def __enter__(self):
        if self.etcd is not None:
            self.etcd.__enter__()
        return self

    def __exit__(self, *exception):
        for site in self.sites:
            if site.node is not None:
                site.node.kill()
                site.node.wait()
        if self.etcd is not None:
            self.etcd.__exit__(*exception)

    def start(self, site):
        plan = self.plan
        join = ",".join(f"{each.host.address}:{CONTROL_PORT}" for each in self.sites)
        flags = {
            "--ranks": site.size,
            "--listen": f"{site.host.address}:{CONTROL_PORT}",
            "--ports": f"{PAYLOAD_PORT}-{PAYLOAD_PORT}",
            "--join": self.etcd.url() if self.etcd else join,
            "--start-ranks": sum(plan.ranks),
            "--min-ranks": plan.floor,
            "--restarts": 1_000_000,
        }
        words = ["run", *(f"{flag}={value}" for flag, value in flags.items())]
        words += ["-m", "tests.soak.workload", plan.on_failure, plan.failure_timeout, site.number]
        with open(self.log_of(site), "a") as log:
            site.node = subprocess.Popen(
                [*TETHER, *site.host.prefix, *ACTORCOMM, *map(str, words)],
                cwd=self.folder,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Linux shares cores out by session, and each rank has one.
            )
        site.is_due_to_end = False

    def log_of(self, site):
        return self.folder / f"host-{site.number}.log"

    def note(self, event, **fields):
        history.append(self.folder, event, **fields)

    def ranks(self, sites=None):
        """The living ones, newcomers too, in the order in which they started."""
        dead = [who for who, rank in self._ranks.items() if not rank.is_alive]
        self.read()  # their last words
        self._ranks = {who: rank for who, rank in self._ranks.items() if who not in dead}
        return [rank for rank in self._ranks.values() if sites is None or rank.site in sites]

    def oldest(self):
        """The site that leads: ranks are numbered in the order in which their nodes joined."""
        return min(self.ranks(), key=lambda rank: int(rank.who.partition(".")[0])).site

    def until(self, condition, what):
        deadline = time.monotonic() + PATIENCE_S
        while True:
            self.read()
            if value := condition():
                return value
            for site in self.sites:
                if not site.is_due_to_end and site.node.poll() is not None:
                    raise AssertionError(f"host {site.number} exited with {site.node.returncode}")
            if time.monotonic() > deadline:
                for rank in self.ranks():
                    rank.send_signal(signal.SIGUSR1)  # It prints its threads' stacks.
                time.sleep(1)
                raise AssertionError(f"a hang: waited {PATIENCE_S} s for {what}")
            time.sleep(POLL_S)

    def until_progress(self):
        """Until a step has committed that began after this call."""
        self.read()
        wanted = self.committed["step"] + 2
        self.until(lambda: self.committed["step"] >= wanted, "a step")

    def until_gone_on_without(self, ranks):
        numbers = {int(rank.who.partition(".")[0]) for rank in ranks}
        # Below its floor a job waits for them, so only time can tell.
        given_s = 2.75 * self.plan.failure_timeout if self.plan.floor > 1 else math.inf
        end = time.monotonic() + given_s
        self.until(
            lambda: numbers.isdisjoint(self.committed["members"]) or time.monotonic() > end,
            f"the loss of {numbers}",
        )

    def until_whole(self):
        """Until all hosts' ranks, and no others, live and have committed a step. Returns it."""
        self.until_progress()
        size, seen = sum(self.plan.ranks), None

        def is_whole():
            nonlocal seen
            if seen == (seen := len(self.records)) or len(self.committed["members"]) != size:
                return False
            steps = [rank.step for rank in self.ranks()]
            return len(steps) == size and all(
                step is not None and step["step"] >= self.committed["step"] - 1 for step in steps
            )

        self.until(is_whole, "the job to be whole")
        return self.committed["step"]

    def finish(self):
        """End the job, and return the nodes' exit codes."""
        for site in self.sites:
            site.is_due_to_end = True
        (self.folder / "stop").touch()
        self.until(lambda: all(site.node.poll() is not None for site in self.sites), "the end")
        self.read()
        return [site.node.returncode for site in self.sites]

    def read(self):
        for record in self._reader.news():
            self.records.append(record)
            event, rank = record["event"], self._ranks.get(record.get("who"))
            if event == "start":
                with contextlib.suppress(psutil.NoSuchProcess):
                    site, process = self.sites[record["host"]], psutil.Process(record["pid"])
                    self._ranks[record["who"]] = Rank(record["who"], site, process)
            elif event == "actor" and rank is not None:
                rank.actors_killed += 1
            elif event == "end" and rank is not None:
                rank.end = record["how"]
            elif event == "step" and has_committed(record):
                self.committed = max(self.committed, record, key=lambda each: each["step"])
                if rank is not None:
                    rank.step = record
