"""How a rank finds its job: the variables that its node sets."""

import os
from dataclasses import dataclass, field

from actorcomm.cluster.secret import SECRET_VARIABLE
from actorcomm.errors import Disconnected
from actorcomm.protocol.messages import Member

_OTHER_LAUNCHERS = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


@dataclass(frozen=True, slots=True)
class Ticket:
    node: str  # a ZeroMQ endpoint
    job: str
    member: Member
    secret: str = field(repr=False)
    local_rank: int = 0  # its place among the ranks of its node
    device: str | None = None  # if the node was given a list of them

    def to_environment(self) -> dict[str, str]:
        return {
            "ACTORCOMM_NODE": self.node,
            "ACTORCOMM_JOB": self.job,
            "ACTORCOMM_RANK": str(self.member.rank),
            "ACTORCOMM_INCARNATION": str(self.member.incarnation),
            "ACTORCOMM_LOCAL_RANK": str(self.local_rank),
            "ACTORCOMM_DEVICE": self.device or "",
            SECRET_VARIABLE: self.secret,
        }


def find_ticket() -> Ticket | None:
    """This process's ticket, or None in a job of one."""
    env = os.environ
    if "ACTORCOMM_NODE" not in env:
        for name in _OTHER_LAUNCHERS:
            if env.get(name, "1") not in ("", "1"):
                raise Disconnected(
                    f"{name}={env[name]} says that another launcher started this process, and "
                    "each process would train alone. Start it with `actorcomm run -n N`, or "
                    f"unset {name} for a job of one."
                )
        return None
    try:
        member = Member(int(env["ACTORCOMM_RANK"]), int(env["ACTORCOMM_INCARNATION"]))
        node, job, secret = env["ACTORCOMM_NODE"], env["ACTORCOMM_JOB"], env[SECRET_VARIABLE]
        local_rank, device = int(env["ACTORCOMM_LOCAL_RANK"]), env.get("ACTORCOMM_DEVICE") or None
        return Ticket(node, job, member, secret, local_rank, device)
    except (KeyError, ValueError) as error:
        raise Disconnected(
            f"ACTORCOMM_NODE is set, but another of the node's variables is missing or wrong "
            f"({error}). Pass all ACTORCOMM_* variables on to this process, or none."
        ) from None
