"""Which libraries take part, and the commands that start a job of each."""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from actorcomm.cli.bench.placement import Placement, Site
from actorcomm.cli.bench.recovery.work import Brief
from actorcomm.errors import InvalidArgument, require_choice

OURS = "actorcomm"
FEWEST_HOSTS = 3  # that can lose any one
SERVER_PORT = 29400  # in a namespace where nothing else listens

_PACKAGE = "actorcomm.cli.bench.recovery"
_PEERS = {
    "torchft": ("torchft", "pip install '.[bench]'"),
    "torchrun": ("torch", "pip install torch"),
}
_ENCLOSE = ["unshare", "--net", "--map-root-user", "sh", "-c", "ip link set lo up && echo && cat"]


@dataclass(frozen=True)
class Stage:
    """`spare` is a host that never fails, for a peer's server. `unplug` takes a host's number."""

    placement: Placement
    spare: Site | None = None
    unplug: Callable[[int], contextlib.AbstractContextManager[None]] | None = None


def choose_peers(named: Sequence[str] | None, stage: Stage) -> list[str]:
    """Unless they are named, those that can take part. The others' absence is reported."""
    chosen = []
    for peer in _PEERS if named is None else named:
        require_choice("each peer", peer, [*_PEERS, "none"])
        if peer == "none":
            continue
        if (obstacle := _obstacle_to(peer, stage)) is None:
            chosen.append(peer)
        elif named is None:
            print(obstacle, file=sys.stderr)
        else:
            raise InvalidArgument(obstacle)
    return chosen


def _obstacle_to(peer: str, stage: Stage) -> str | None:
    (module, remedy), placement = _PEERS[peer], stage.placement
    if find_spec(module) is None:
        return f"{peer} is not installed; `{remedy}` adds it"
    if not placement.ranks == len(placement.sites) >= FEWEST_HOSTS:
        return f"{peer} takes part only with {FEWEST_HOSTS} nodes or more, of one rank each"
    try:
        with _enclosed(stage):
            return None
    except OSError as error:
        return (
            f"{peer} listens on every interface, so it needs a network namespace, which could not "
            f"be made ({error}); install util-linux and iproute2, and allow user namespaces"
        )


@contextlib.contextmanager
def _enclosed(stage: Stage) -> Iterator[tuple[Sequence[Site], Site]]:
    """The hosts and the spare one, where nobody else can reach them."""
    if stage.spare is not None:
        yield stage.placement.sites, stage.spare
        return
    pipe = subprocess.PIPE
    with subprocess.Popen(_ENCLOSE, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT) as holder:
        assert holder.stdout is not None
        if (answer := holder.stdout.readline()) != b"\n":
            raise OSError(answer.decode(errors="replace").strip())
        prefix = ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]
        yield [Site(1, prefix=prefix)] * stage.placement.ranks, Site(0, prefix=prefix)


@contextlib.contextmanager
def commands_of(library: str, stage: Stage, brief: Brief) -> Iterator[list[list[str]]]:
    """One for each host, and for a peer, its server's last."""
    if library == OURS:
        with stage.placement.commands(["-m", f"{_PACKAGE}.ours"], restarts=1) as commands:
            yield [[*words, str(brief._replace(host=n))] for n, words in enumerate(commands)]
        return
    with _enclosed(stage) as (sites, spare):
        brief = brief._replace(coordinator=f"{spare.address}:{SERVER_PORT}")
        script = ["-m", f"{_PACKAGE}.with_{library}"]
        python = ["env", f"GLOO_SOCKET_IFNAME={stage.placement.interface}", "OMP_NUM_THREADS=1"]
        # Or restarted ranks would find their predecessors' addresses in the store.
        python += ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", sys.executable]
        commands = []
        for number, site in enumerate(sites):
            own = brief._replace(host=number, address=site.address)
            launcher = _torchrun(own) if library == "torchrun" else []
            commands.append([*site.prefix, *python, *launcher, *script, str(own)])
        yield [*commands, [*spare.prefix, *python, *script, "serve", str(brief)]]


def _torchrun(brief: Brief) -> list[str]:
    """Its defaults would add waits of 15 and 30 s."""
    beats = f"keep_alive_interval=1,keep_alive_max_attempt={max(2, round(brief.timeout))}"
    return [
        *("-m", "torch.distributed.run", f"--nnodes={brief.seats - 1}:{brief.seats}"),
        *("--max-restarts=10", "--shutdown-timeout=1", f"--local-addr={brief.address}"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint={brief.coordinator}", "--rdzv-id=recovery"),
        f"--rdzv-conf=is_host=0,last_call_timeout=1,{beats}",
        f"--log-dir={brief.folder}",
    ]
