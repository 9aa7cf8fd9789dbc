"""The keys of a tree file. The reader and the JSON Schema both follow from these annotations.

Files are kept for good: add keys, but change no name and no meaning without a new `VERSION`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import inf
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from msgspec import field

from actorcomm.config.forms import (
    Choice,
    Command,
    Count,
    Environment,
    Flag,
    Schema,
    Text,
    Time,
    Verbatim,
    Version,
    Word,
    Words,
)
from actorcomm.config.tables import Children, Key, Spec, Table

VERSION = 1

Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]
AutoShutdown = Literal["never", "any_significant", "all_significant"]
Restart = Literal["permanent", "transient", "temporary"]
OnFailure = Literal["raise", "shrink"]
Transport = Literal["auto", "shm", "tcp", "nccl", "gloo", "mpi"]
LogFormat = Literal["text", "json"]

_NAME = Text('a name without "/" or "@" that does not begin with "#"', "^[^#/@][^/@]*$")
_DOTTED = r"[^\s.:/\\]+(?:\.[^\s.:/\\]+)*"
_ACTOR = Text('"module:Class", such as "my_app.actors:Counter"', f"^{_DOTTED}:{_DOTTED}$")
_ADDRESS = Word('an address in quotes, such as "lab-0:29500"')
_PATH = Text("a path in quotes")
_NODE_TIME = Time(1.0, 1e6)
_RANK_TIME = Time(0.1, infinity=inf)

_STRATEGY = Key(Choice(*get_args(Strategy)), "Which children restart when one of them ends.")
_MAX_RESTARTS = Key(Count(0), "It gives up after more restarts than this within the period.")
_PERIOD = Key(Time(0.001, infinity=inf), "The time over which restarts are counted.")
_AUTO_SHUTDOWN = Key(
    Choice(*get_args(AutoShutdown)), "Whether it ends with any or all of its significant children."
)
_RESTART = Key(
    Choice(*get_args(Restart)), "Restart it after any exit, only after a crash, or never."
)
_SIGNIFICANT = Key(Flag(), "Whether its end can end its supervisor; see auto_shutdown.")


class _Child(Spec, frozen=True, kw_only=True, tag=True):
    name: Annotated[str, Key(_NAME, "Its name, which no sibling has.")]
    shutdown: Annotated[
        float | None,
        Key(Time(infinity=inf, brutal_kill=0.0), "How long it gets to stop before it is killed."),
    ] = None
    backoff: Annotated[
        float, Key(Time(), "The wait before a restart, which doubles with each one.")
    ] = 0.0
    max_backoff: Annotated[float, Key(Time(), "The longest such wait.")] = 30.0
    mailbox: Annotated[int | None, Key(Count(1), "How many messages may wait for it.")] = None


class _PlainChild(_Child, frozen=True, kw_only=True):
    restart: Annotated[Restart, _RESTART] = "permanent"
    significant: Annotated[bool, _SIGNIFICANT] = False


class ActorSpec(_PlainChild, frozen=True, kw_only=True):
    noun = "an actor"

    actor: Annotated[
        str, Key(_ACTOR, "Its class, as module:Class. The file's folder is searched first.")
    ]
    kwargs: Annotated[dict[str, Any], Key(Verbatim(), "The arguments of that class.")] = field(
        default_factory=dict
    )


class NestedSpec(_PlainChild, frozen=True, kw_only=True):
    noun = "a supervisor"

    supervisor: SupervisorSpec


class PoolSpec(_PlainChild, frozen=True, kw_only=True):
    noun = "a pool"

    template: Annotated[
        ActorSpec,
        Key(Table(ActorSpec, name="worker"), "The actor that the pool starts on each request."),
    ]
    max_restarts: Annotated[int, _MAX_RESTARTS] = 1
    period: Annotated[float, _PERIOD] = 5.0
    auto_shutdown: Annotated[AutoShutdown, _AUTO_SHUTDOWN] = "never"


class RanksSpec(_Child, frozen=True, kw_only=True):
    """What is None was not given, and is the node's to choose."""

    noun = "a group of ranks"

    restart: Annotated[Restart | None, _RESTART] = None
    significant: Annotated[bool | None, _SIGNIFICANT] = None
    ranks: Annotated[int, Key(Count(1), "How many rank processes to start on this host.")]
    command: Annotated[
        tuple[str, ...], Key(Command(), "What each rank runs, in the file's folder.")
    ]
    restarts: Annotated[int | None, Key(Count(0), "How often each rank may be replaced.")] = None
    restart_all: Annotated[
        bool, Key(Flag(), "Start all ranks again after a failure that cannot be healed in place.")
    ] = False
    devices: Annotated[
        tuple[str, ...],
        Key(Words(Word('a device, such as 0 or "cpu"', or_number=True)), "Each rank's device."),
    ] = ()
    env: Annotated[dict[str, str], Key(Environment(), "Variables to set for each rank.")] = field(
        default_factory=dict
    )


ChildSpec = ActorSpec | NestedSpec | PoolSpec | RanksSpec

_CHILDREN = Key(
    Children(actor=ActorSpec, children=NestedSpec, template=PoolSpec, ranks=RanksSpec),
    "Its children, in the order in which they start.",
)


class SupervisorSpec(Spec, frozen=True, kw_only=True):
    noun = "[supervisor]"

    strategy: Annotated[Strategy, _STRATEGY] = "one_for_one"
    max_restarts: Annotated[int, _MAX_RESTARTS] = 1
    period: Annotated[float, _PERIOD] = 5.0
    auto_shutdown: Annotated[AutoShutdown, _AUTO_SHUTDOWN] = "never"
    dead_letters: Annotated[
        str | None, Key(_NAME, "The child that is told of each cast that was never handled.")
    ] = None
    children: Annotated[tuple[ChildSpec, ...], _CHILDREN] = ()


class NodeSpec(Spec, frozen=True, kw_only=True):
    """Addresses and ports are still text here; `node.building.node_options` parses them."""

    noun = "[node]"

    name: Annotated[str | None, Key(_NAME, 'This node\'s name, as in "counter@lab-1".')] = None
    listen: Annotated[str | None, Key(_ADDRESS, "Let other nodes join at this HOST:PORT.")] = None
    join: Annotated[
        tuple[str, ...],
        Key(Words(_ADDRESS), "Join the job of any of these nodes, or etcd://HOST:PORT/JOB."),
    ] = ()
    advertise: Annotated[
        str | None, Key(Word("a host in quotes"), "Where other nodes reach this host.")
    ] = None
    ports: Annotated[
        str | None,
        Key(
            Word('a range in quotes, such as "29501-29510"', or_number=True),
            "The ports that this node may pick to listen on, as LOW-HIGH.",
        ),
    ] = None
    tls: Annotated[bool, Key(Flag(), "Encrypt payloads between nodes.")] = False
    min_ranks: Annotated[
        int | None, Key(Count(1), "The job waits whenever it has fewer ranks than this.")
    ] = None
    start_ranks: Annotated[
        int | None, Key(Count(1), "Start once all nodes together have this many ranks.")
    ] = None
    join_timeout: Annotated[
        float | None, Key(_NODE_TIME, "How long to wait for other nodes to start.")
    ] = None
    node_timeout: Annotated[
        float | None, Key(_NODE_TIME, "When to go on without a silent node.")
    ] = None
    metrics: Annotated[
        str | None,
        Key(
            Word('a port, or an address in quotes such as "0.0.0.0:9400"', or_number=True),
            "Serve metrics for Prometheus at this [HOST:]PORT, on loopback unless it has a host.",
        ),
    ] = None
    trace: Annotated[
        str | None, Key(_PATH, "The file for a trace of the whole job, from this file's folder.")
    ] = None
    log_format: Annotated[
        LogFormat | None, Key(Choice(*get_args(LogFormat)), "How the node writes each line.")
    ] = None
    log_dir: Annotated[
        str | None, Key(_PATH, "The folder for a log file of each rank, from this file's folder.")
    ] = None


class RankSpec(Spec, frozen=True, kw_only=True):
    """What is None was not given."""

    noun = "[rank]"

    strategy: Annotated[Strategy | None, _STRATEGY] = None
    max_restarts: Annotated[int | None, _MAX_RESTARTS] = None
    period: Annotated[float | None, _PERIOD] = None
    on_failure: Annotated[
        OnFailure | None,
        Key(Choice(*get_args(OnFailure)), "What operations do once a rank is lost."),
    ] = None
    transport: Annotated[
        Transport | None, Key(Choice(*get_args(Transport)), "How payloads travel.")
    ] = None
    failure_timeout: Annotated[
        float | None, Key(_RANK_TIME, "A rank that is frozen for this long is removed.")
    ] = None
    op_timeout: Annotated[
        float | None,
        Key(_RANK_TIME, "A rank that keeps an operation waiting this long is removed."),
    ] = None
    children: Annotated[
        tuple[ChildSpec, ...], Key(_CHILDREN.form, "Your own children in each rank's tree.")
    ] = ()


class Tree(Spec, frozen=True, kw_only=True):
    noun = "the file's top level"

    path: str = ""  # absolute
    version: Annotated[int, Key(Version(VERSION), "The version of the file's format.")] = 1
    node: Annotated[NodeSpec, Key(Table(NodeSpec), "This node's name, and its peers.")] = NodeSpec()
    supervisor: Annotated[
        SupervisorSpec, Key(Table(SupervisorSpec), "The node's top supervisor.")
    ] = SupervisorSpec()
    rank: Annotated[
        RankSpec, Key(Table(RankSpec), "The tree inside each rank, and the defaults of connect().")
    ] = RankSpec()

    @property
    def folder(self) -> Path:
        return Path(self.path).parent

    @property
    def ranks(self) -> RanksSpec | None:
        """The one child that has ranks, at whatever depth."""
        return next((c for c in walk(self.supervisor.children) if isinstance(c, RanksSpec)), None)


def walk(children: Iterable[ChildSpec]) -> Iterator[ChildSpec]:
    """These and all below them, in the order in which they start."""
    for child in children:
        yield child
        if isinstance(child, NestedSpec):
            yield from walk(child.supervisor.children)


def json_schema() -> Schema:
    """For editors, in draft 7, which all of them read."""
    definitions: Schema = {}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "An actorcomm supervision tree",
        **Table(Tree).describe(definitions),
        "definitions": definitions,
    }
