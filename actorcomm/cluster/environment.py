"""How a rank finds its job: the variables that its node sets."""

import json
import os
from dataclasses import dataclass, field
from typing import NamedTuple

from actorcomm.cluster.secret import SECRET_VARIABLE
from actorcomm.errors import Disconnected
from actorcomm.protocol.messages import Member

LODGING_VARIABLE = "ACTORCOMM_TREE"


@dataclass(frozen=True, slots=True)
class Ticket:
    node: str  # a ZeroMQ endpoint
    job: str
    member: Member
    secret: str = field(repr=False)
    local_rank: int = 0  # its place among the ranks of its node
    device: str | None = None  # if the node was given a list of them
    host: str = ""  # the node's IP address, unless it listens everywhere and knows none

    def to_environment(self) -> dict[str, str]:
        return {
            "ACTORCOMM_NODE": self.node,
            "ACTORCOMM_JOB": self.job,
            "ACTORCOMM_RANK": str(self.member.rank),
            "ACTORCOMM_INCARNATION": str(self.member.incarnation),
            "ACTORCOMM_LOCAL_RANK": str(self.local_rank),
            "ACTORCOMM_DEVICE": self.device or "",
            "ACTORCOMM_HOST": self.host,
            SECRET_VARIABLE: self.secret,
        }


class Lodging(NamedTuple):
    """What a rank learns besides, if its node has a tree file."""

    section: str  # the file's `[rank]`, as JSON
    folder: str
    peers: tuple[str, ...]  # the addresses of the node, and of those in its `join`
    node_timeout: float

    def to_environment(self) -> dict[str, str]:
        """The section goes as it is, since quoting it again could double its size."""
        return {LODGING_VARIABLE: f"{json.dumps(self[1:])}\n{self.section}"}


def find_lodging() -> Lodging | None:
    rest, _, section = os.environ.get(LODGING_VARIABLE, "").partition("\n")
    return Lodging(section, *json.loads(rest)) if section else None


def find_ticket() -> Ticket | None:
    """The one that this process was started with, if a node of ours has started it."""
    env = os.environ
    if "ACTORCOMM_NODE" not in env:
        return None
    try:
        member = Member(int(env["ACTORCOMM_RANK"]), int(env["ACTORCOMM_INCARNATION"]))
        node, job, secret = env["ACTORCOMM_NODE"], env["ACTORCOMM_JOB"], env[SECRET_VARIABLE]
        local_rank, device = int(env["ACTORCOMM_LOCAL_RANK"]), env.get("ACTORCOMM_DEVICE") or None
        return Ticket(node, job, member, secret, local_rank, device, env.get("ACTORCOMM_HOST", ""))
    except (KeyError, ValueError) as error:
        raise Disconnected(
            f"ACTORCOMM_NODE is set, but another of the node's variables is missing or wrong "
            f"({error}). Pass all ACTORCOMM_* variables on to this process, or none."
        ) from None
