"""Keeps one job under fire, and judges it. The seed fixes the faults, but not their moments."""

import random
import time
from collections import Counter
from dataclasses import dataclass, field

from tests import etcd, namespaces
from tests.soak import checker, faults, leftovers
from tests.soak.fleet import Fleet
from tests.soak.gauges import Gauges

STALL_LIMIT_S = 30
SECOND_FAULTS = 0.3  # the share of lethal ones that get a second
# The oldest node leads. So none is spared for this share of a job, and from then on it is.
OPEN_SEASON = 0.4


@dataclass
class Verdict:
    complaints: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    second_faults: int = 0
    steps: int = 0
    stalls: dict[str, float] = field(default_factory=dict)  # the longest after each kind
    trends: list = field(default_factory=list)


def why_unavailable():
    return namespaces.why_unavailable(with_faults=True) or etcd.why_unavailable()


def draw(plan, count, seed):
    """Episodes with that many faults in all. Each is a fault, and perhaps a second."""
    rng, episodes = random.Random(seed), []
    weights = faults.FIRST | (faults.WITH_ETCD if plan.has_etcd else {})
    while sum(map(len, episodes)) < count:
        [first] = rng.choices([*weights], weights.values())
        if first is faults.blackout and len(episodes) > OPEN_SEASON * count / 1.2:
            continue  # It spares nobody.
        has_second = first in faults.LETHAL and rng.random() < SECOND_FAULTS
        episodes.append((first, rng.choice(faults.SECOND)) if has_second else (first,))
    return episodes


def soak(folder, plan, episodes, seed):
    verdict, rng, gauges = Verdict(), random.Random(seed), Gauges()
    with (
        namespaces.network(len(plan.ranks) + plan.has_etcd) as hosts,
        Fleet(folder, plan, hosts) as fleet,
    ):
        try:
            for site in fleet.sites:
                fleet.start(site)
            fleet.note("calm", step=fleet.until_whole())
            spared = []
            for number, kinds in enumerate(episodes):
                if not spared and number >= OPEN_SEASON * len(episodes):
                    spared = _choose_spared(fleet, rng)
                _play(faults.Episode(fleet, rng, spared), kinds, verdict)
                fleet.note("calm", step=fleet.until_whole())
                gauges.sample(fleet, spared)
            shared = leftovers.shared_files(fleet)
            if any(codes := fleet.finish()):
                verdict.complaints.append(f"the nodes exited with {codes}")
            verdict.complaints += leftovers.complaints(fleet, shared)
        except AssertionError as error:
            verdict.complaints.append(f"after {verdict.counts.total()} faults: {error}")
        else:
            verdict.complaints += checker.complaints(fleet.records, STALL_LIMIT_S)
    for site in fleet.sites:
        if "Traceback" in fleet.log_of(site).read_text(errors="replace"):
            verdict.complaints.append(f"there is a traceback in {fleet.log_of(site)}")
    for kind, seconds in checker.stalls(fleet.records):
        verdict.stalls[kind] = max(seconds, verdict.stalls.get(kind, 0))
    verdict.steps, verdict.trends = fleet.committed["step"], gauges.trends()
    verdict.complaints += [f"a leak: {trend}" for trend in verdict.trends if not trend.is_flat]
    return verdict


def _choose_spared(fleet, rng):
    """The leader, and where that leaves enough to attack, a follower."""
    oldest = fleet.oldest()
    followers = [site for site in fleet.sites if site is not oldest]
    return [oldest, *rng.sample(followers, len(fleet.sites) > 3)]


def _play(episode, kinds, verdict):
    fleet, rng, struck = episode.fleet, episode.rng, []
    # Without their rest, the ranks are in the middle of an operation at almost any moment.
    (fleet.folder / "hurry").touch()
    known = fleet.committed["step"]
    fleet.until(lambda: fleet.committed["step"] > known, "a step")
    for kind in kinds:
        if kind is faults.kill_node and not episode.hosts_to_spare:
            kind = faults.kill_rank
        if kind is faults.kill_newcomer and kinds[0] is not faults.kill_rank:
            _mend(struck)
        time.sleep(_delay_s(kinds[0] if struck else None, fleet.plan, rng))
        episode.kind = kind.__name__.replace("_", " ")
        verdict.counts[episode.kind] += 1
        struck.append(kind(episode))
        next(struck[-1])
        (fleet.folder / "hurry").unlink(missing_ok=True)
    verdict.second_faults += len(kinds) - 1
    _mend(struck)


def _delay_s(first, plan, rng):
    """A second fault aims at the moment when the job acts on the first."""
    if first in (faults.freeze_rank, faults.freeze_node, faults.freeze_host, faults.partition):
        return plan.failure_timeout * rng.uniform(0.9, 1.15)
    return rng.uniform(0, 0.04)


def _mend(struck):
    while struck:
        next(struck.pop(0), None)
