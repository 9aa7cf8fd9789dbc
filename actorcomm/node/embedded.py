"""The process of a node that adopts its ranks. `cluster.embedding` starts it."""

import os
import signal
import socket
import sys

import msgspec

from actorcomm.cluster.embedding import JOIN_TIMEOUT_S, Charter
from actorcomm.cluster.listeners import address_of
from actorcomm.node.adoption import Adoption
from actorcomm.node.console import Console
from actorcomm.node.launch import default_name, listen_for_commands, serve_job
from actorcomm.node.life import Setup
from actorcomm.node.options import NodeOptions

# A launcher sends these to all that it can find. They are for the ranks, with which the node ends.
_IGNORED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def main() -> int:
    for number in _IGNORED:
        signal.signal(number, signal.SIG_IGN)
    charter = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Charter)
    gate = None if charter.gate_fd is None else socket.socket(fileno=charter.gate_fd)
    options = NodeOptions(
        (),
        len(charter.pids),
        restarts=0,
        listen=None if gate is None else address_of(gate),
        join=charter.founder,
        start_ranks=charter.size,
        join_timeout=JOIN_TIMEOUT_S,
        first_rank=charter.first_rank,
        fragile=charter.is_fragile,
    )
    if os.fork():
        os._exit(0)
    adoption = Adoption(charter.pids, socket.socket(fileno=charter.desk_fd))
    setup = Setup(default_name(), options, charter.secret, gate or listen_for_commands(), Console())
    return serve_job(setup, adoption.start, stopped_by=())


if __name__ == "__main__":
    sys.exit(main())
