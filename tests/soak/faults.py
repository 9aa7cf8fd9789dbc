"""The kinds of fault. Each is a generator: it strikes, yields, and then mends what it has broken.

A second fault may strike at the yield. Each says beforehand what the job may lose to it.
"""

import signal
import time

from tests.soak.fleet import CONTROL_PORT, PAYLOAD_PORT
from tests.soak.workload import ACTOR_SIGNALS

BRIEF = 0.2  # of the failure timeout, at most
OVERLONG = 0.4  # If a busy machine stretches a brief fault to this, it may cost its target.


class Episode:
    """From one calm to the next. It leaves the job a quorum, and a host that holds the state."""

    def __init__(self, fleet, rng, spared):
        self.fleet, self.rng, self.kind = fleet, rng, None
        self._oldest = fleet.oldest()
        younger = [site for site in fleet.sites if site is not self._oldest]
        self._spared = spared or [rng.choice(younger)]
        self._lost = []

    @property
    def hosts_to_spare(self):
        return (len(self.fleet.sites) - 1) // 2 - len(self._lost)

    @property
    def has_lost_a_host(self):
        return bool(self._lost)

    @property
    def targets(self):
        return [site for site in self.fleet.sites if site not in self._spared + self._lost]

    def may_lose(self, ranks=(), sites=()):
        ranks, hosts = [rank.who for rank in ranks], [site.number for site in sites]
        self.fleet.note("fault", kind=self.kind, ranks=ranks, hosts=hosts)

    def doom_site(self):
        """The leader more often than the others."""
        site = self.rng.choice(self.targets + [self._oldest] * (self._oldest in self.targets))
        self._lost.append(site)
        self.may_lose(sites=[site])
        return site

    def doom_rank(self):
        ranks = self.fleet.until(lambda: self.fleet.ranks(self.targets), "a rank to attack")
        self.may_lose([rank := self.rng.choice(ranks)])
        return rank

    def doom_newcomer(self):
        def newcomers():
            return [rank for rank in self.fleet.ranks() if rank.step is None]

        known = self.fleet.committed["step"]
        self.fleet.until(lambda: newcomers() or self.fleet.committed["step"] > known + 9, "anyone")
        # It may be quicker than we are.
        self.may_lose([rank := (newcomers() or self.fleet.ranks(self.targets))[-1]])
        return rank

    def any_site(self):
        self.may_lose()
        return self.rng.choice([site for site in self.fleet.sites if site not in self._lost])

    def any_member(self):
        self.may_lose()
        ranks = self.fleet.ranks([site for site in self.fleet.sites if site not in self._lost])
        return self.rng.choice([rank for rank in ranks if rank.step is not None])

    def briefly(self, strike, mend, site):
        timeout, began = self.fleet.plan.failure_timeout, time.monotonic()
        strike()
        time.sleep(self.rng.uniform(0, BRIEF * timeout))
        mend()
        if time.monotonic() - began > OVERLONG * timeout:
            self.may_lose(sites=[site])

    def hosts_but(self, *sites):
        return [site.host for site in self.fleet.sites if site not in sites]

    def start_again(self, site):
        """At once, while the others recover, or after they have."""
        self.fleet.until(lambda: site.node.poll() is not None, f"the end of host {site.number}")
        if self.rng.random() < 0.5 and self.fleet.plan.floor == 1:
            self.fleet.until_progress()
        self.fleet.start(site)


def _signal(processes, number):
    for process in processes:
        process.send_signal(number)


def _pause(episode, processes, site):
    episode.briefly(
        lambda: _signal(processes, signal.SIGSTOP), lambda: _signal(processes, signal.SIGCONT), site
    )


def kill_rank(episode):
    rank = episode.doom_rank()
    rank.send_signal(signal.SIGKILL)
    yield
    episode.fleet.until(lambda: not rank.is_alive, "a killed rank's end")


def kill_newcomer(episode):
    """While it starts, connects, waits, or gets the state."""
    rank = episode.doom_newcomer()
    time.sleep(episode.rng.uniform(0, 0.3))
    rank.send_signal(signal.SIGKILL)
    yield
    episode.fleet.until(lambda: not rank.is_alive, "a killed rank's end")


def freeze_rank(episode):
    rank = episode.doom_rank()
    rank.send_signal(signal.SIGSTOP)
    yield
    episode.fleet.until(lambda: not rank.is_alive, "a frozen rank's removal")


def pause_rank(episode):
    rank = episode.any_member()
    _pause(episode, [rank], rank.site)
    yield


def kill_actor(episode):
    rank = episode.any_member()
    before = rank.actors_killed
    rank.send_signal(episode.rng.choice([*ACTOR_SIGNALS, *ACTOR_SIGNALS[:2], ACTOR_SIGNALS[0]]))
    yield
    episode.fleet.until(lambda: rank.actors_killed > before or not rank.is_alive, "an actor's end")


def _end_node(episode, site, number):
    site.is_due_to_end = True
    site.node.send_signal(number)
    yield
    episode.start_again(site)


def kill_node(episode):
    return _end_node(episode, episode.doom_site(), signal.SIGKILL)


def drain_node(episode):
    return _end_node(episode, episode.doom_site(), signal.SIGTERM)


def drain_rank(episode):
    site = episode.doom_site()
    rank = episode.rng.choice(episode.fleet.ranks([site]))
    site.is_due_to_end = True
    rank.send_signal(signal.SIGTERM)
    yield
    episode.fleet.until(lambda: not rank.is_alive, "a draining rank's end")
    episode.fleet.read()
    assert rank.end == "Drained", f"{rank.who} did not drain"
    site.node.terminate()  # The rank is not replaced, so only a new node makes the job whole.
    episode.start_again(site)


def _freeze(episode, with_ranks):
    site = episode.doom_site()
    ranks = episode.fleet.ranks([site])
    processes = [site.node, *ranks * with_ranks]
    _signal(processes, signal.SIGSTOP)
    yield
    episode.fleet.until_gone_on_without(ranks)
    _signal(episode.rng.sample(processes, len(processes)), signal.SIGCONT)


def freeze_node(episode):
    """Its ranks go on working until they are shut out."""
    return _freeze(episode, with_ranks=False)


def freeze_host(episode):
    return _freeze(episode, with_ranks=True)


def pause_node(episode):
    site = episode.any_site()
    _pause(episode, [site.node], site)
    yield


def _cut(senders, receivers, port=None):
    for host in receivers:
        host.drop(senders, port)


def _sever(side, others):
    _cut(side, others)
    _cut(others, side)


def _heal(hosts):
    for host in hosts:
        host.heal()


def _until_shut_out(episode, ranks):
    yield
    episode.fleet.until_gone_on_without(ranks)
    if episode.rng.random() < episode.fleet.plan.lingering:
        episode.fleet.until(lambda: not any(rank.is_alive for rank in ranks), "NoQuorum")
    _heal(episode.fleet.hosts)


def partition(episode):
    sites = [episode.doom_site() for _ in range(episode.rng.randint(1, episode.hosts_to_spare))]
    ranks = episode.fleet.ranks(sites)
    # The smaller side may still reach etcd.
    servers = episode.fleet.hosts[len(episode.fleet.sites) :] * (episode.rng.random() < 0.5)
    _sever([site.host for site in sites], episode.hosts_but(*sites) + servers)
    return _until_shut_out(episode, ranks)


def one_way_partition(episode):
    """Of all packets, or of the calls between nodes."""
    site = episode.doom_site()
    ranks, sides = episode.fleet.ranks([site]), [[site.host], episode.hosts_but(site)]
    _cut(*episode.rng.sample(sides, 2), episode.rng.choice([None, CONTROL_PORT]))
    return _until_shut_out(episode, ranks)


def brief_partition(episode):
    site = episode.any_site()
    others = episode.hosts_but(site)
    peers = episode.rng.sample(others, episode.rng.randint(1, len(others)))
    episode.briefly(lambda: site.host.drop(peers), site.host.heal, site)
    yield


def blackout(episode):
    """All hosts are cut off from each other for longer than the timeout."""
    fleet = episode.fleet
    episode.may_lose(sites=fleet.sites)  # whichever are back last
    for host in fleet.hosts:
        host.drop([other for other in fleet.hosts if other is not host])
    time.sleep(fleet.plan.failure_timeout * episode.rng.uniform(1.55, 1.7))
    _heal(fleet.hosts)
    yield


def _reset(episode, port):
    episode.may_lose()
    hosts = episode.hosts_but()
    episode.fleet.until(lambda: episode.rng.choice(hosts).reset(port), "a connection to reset")
    yield


def reset_payloads(episode):
    return _reset(episode, PAYLOAD_PORT)


def reset_control(episode):
    return _reset(episode, CONTROL_PORT)


def kill_etcd(episode):
    """Every other time its data goes too, unless a second fault needs that."""
    fleet = episode.fleet
    episode.may_lose()
    fleet.etcd.kill()
    yield
    if not episode.has_lost_a_host:
        fleet.until_progress()
    fleet.etcd.start(wipe=not episode.has_lost_a_host and episode.rng.random() < 0.5)
    fleet.until(lambda: time.sleep(0.2) or fleet.etcd.contents(), "the job's key")


def freeze_etcd(episode):
    episode.may_lose()
    episode.fleet.etcd.send_signal(signal.SIGSTOP)
    yield
    time.sleep(episode.rng.uniform(0, episode.fleet.plan.failure_timeout))
    episode.fleet.etcd.send_signal(signal.SIGCONT)


def kill_most_nodes(episode):
    """With etcd, a job needs no quorum."""
    sites = [episode.doom_site() for _ in episode.targets]
    for site in sites:
        site.is_due_to_end = True
        site.node.kill()
    yield
    for site in sites:
        episode.start_again(site)


# With their weights.
FIRST = {
    kill_rank: 6,
    freeze_rank: 2,
    pause_rank: 2,
    drain_rank: 1,
    kill_actor: 4,
    kill_node: 4,
    freeze_node: 1,
    freeze_host: 1,
    pause_node: 2,
    drain_node: 1,
    partition: 2,
    one_way_partition: 2,
    brief_partition: 2,
    blackout: 1,
    reset_payloads: 2,
    reset_control: 2,
}
WITH_ETCD = {kill_etcd: 4, freeze_etcd: 1, kill_most_nodes: 1}
# What strikes while the job recovers from one of `LETHAL`.
SECOND = (kill_rank, kill_node, kill_newcomer, kill_actor, pause_rank, reset_payloads)
LETHAL = (kill_rank, freeze_rank, kill_node, freeze_node, freeze_host, drain_node, partition)
LETHAL += (kill_etcd, freeze_etcd)
