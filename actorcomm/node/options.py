"""What a node is told when it starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import get_args

from actorcomm._support import require_support
from actorcomm.arrays.loops import MAX_MEMBERS
from actorcomm.cluster.etcd.url import EtcdUrl
from actorcomm.errors import InvalidArgument, require_choice, require_count, require_number
from actorcomm.node.log_lines import LogFormat
from actorcomm.protocol.coordinator import MAX_RANKS
from actorcomm.protocol.joining import Address, NodeTerms

DEFAULT_RESTARTS = 3
DEFAULT_JOIN_TIMEOUT_S = 600.0
DEFAULT_GRACE_S = 5.0
DEFAULT_DRAIN_S = 60.0
DEFAULT_LINE_TIMEOUT_S = 10.0
SHORTEST_TIMEOUT_S = 1.0
LONGEST_TIMEOUT_S = 1e6


@dataclass(frozen=True, slots=True)
class NodeOptions:
    """Those of `actorcomm run`. Without `listen` and `join`, the node is a job by itself."""

    command: Sequence[str]
    ranks: int
    restarts: int = DEFAULT_RESTARTS
    listen: Address | None = None
    join: Sequence[Address] = ()
    min_ranks: int | None = None
    advertise: str | None = None
    ports: range | None = None
    join_timeout: float = DEFAULT_JOIN_TIMEOUT_S
    terms: NodeTerms = field(default_factory=NodeTerms)
    devices: Sequence[str] = ()  # one for each rank, as `parse_device` gives them
    first_rank: int | None = None  # if it adopts ranks, which another launcher has numbered
    fragile: bool = False  # One rank's death ends the job, as MPI has it.
    folder: str | None = None  # where the command runs, if not in the node's own
    env: Mapping[str, str] = field(default_factory=dict)
    shutdown: float | None = None  # between asking the ranks to stop and killing them
    start_ranks: int | None = None
    etcd: EtcdUrl | None = None  # With it, `join` is only for reaching other nodes' actors.
    trace: str | None = None  # the file for a trace of the whole job
    metrics: Address | None = None  # where Prometheus may scrape
    log_format: LogFormat = "text"
    log_dir: str | None = None

    def __post_init__(self) -> None:
        require_support()
        is_alone = self.listen is None and not self.join and self.etcd is None
        if require_count("the number of ranks", self.ranks, int(is_alone)) > MAX_MEMBERS:
            raise InvalidArgument(f"a node runs at most {MAX_MEMBERS} ranks; got {self.ranks}")
        if self.devices and len(self.devices) != self.ranks:
            raise InvalidArgument(
                f"there are {self.ranks} ranks but {len(self.devices)} devices; list one for each "
                "rank, such as 0,1,cpu. A GPU may be listed more than once."
            )
        require_count("restarts", self.restarts, 0)
        require_choice("--log-format", self.log_format, get_args(LogFormat))
        if self.log_dir == "":
            raise InvalidArgument("--log-dir is empty; name a folder, or leave it out")
        counts = {"--min-ranks": self.min_ranks, "--start-ranks": self.start_ranks}
        for option, count in counts.items():
            if count is not None and require_count(option, count, 1) > MAX_RANKS:
                raise InvalidArgument(f"a job has at most {MAX_RANKS} ranks; lower {option}")
        if self.ranks_to_start < (self.min_ranks or 0):
            raise InvalidArgument("--start-ranks is below --min-ranks; raise it, or leave it out")
        if self.shutdown is not None:
            require_number("--shutdown", self.shutdown, 0)
        limits = {"--join-timeout": self.join_timeout, "--node-timeout": self.terms.node_timeout}
        for option, seconds in limits.items():
            if (
                seconds is not None
                and require_number(option, seconds, SHORTEST_TIMEOUT_S) > LONGEST_TIMEOUT_S
            ):
                raise InvalidArgument(f"{option} is at most {LONGEST_TIMEOUT_S:.0f} seconds")
        needs_peers = {
            "--advertise": self.advertise is not None,
            "--ports": self.ports is not None,
            **{f"a {option} above -n": (n or 0) > self.ranks for option, n in counts.items()},
        }
        for option, is_given in needs_peers.items():
            if is_given and is_alone:
                raise InvalidArgument(f"{option} is for several nodes; add --listen or --join")

    @property
    def line_timeout(self) -> float:
        """After which a silent connection to another node is closed."""
        return self.terms.node_timeout or DEFAULT_LINE_TIMEOUT_S

    @property
    def all_terms(self) -> NodeTerms:
        return self.terms._replace(arbiter=self.etcd is not None)

    @property
    def ranks_to_start(self) -> int:
        return self.start_ranks or self.min_ranks or max(1, self.ranks)

    @property
    def grace(self) -> float:
        """For a rank that has got a signal."""
        return DEFAULT_GRACE_S if self.shutdown is None else self.shutdown

    @property
    def drain_grace(self) -> float:
        """For one that is to finish its step first."""
        return DEFAULT_DRAIN_S if self.shutdown is None else self.shutdown

    @property
    def is_named_as_founder(self) -> bool:
        """If not, the first of `join` may still turn out to be this node by another name."""
        if not self.join or self.listen is None:
            return not self.join
        first = self.join[0]
        return first.port == self.listen.port and first.host in (self.listen.host, self.advertise)
