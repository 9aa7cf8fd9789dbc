"""Setting up a node's process, and the node that `actorcomm run` starts."""

import contextlib
import logging
import os
import re
import resource
import secrets
import signal
import socket
import sys
import traceback
from collections.abc import Iterator, Sequence
from functools import partial

from actorcomm.actors import Supervisor, run
from actorcomm.cluster.addresses import LOOPBACK
from actorcomm.cluster.listeners import listen_for_nodes
from actorcomm.cluster.secret import find_secret
from actorcomm.errors import ActorcommError, InvalidArgument
from actorcomm.node.console import Console, ConsoleLog
from actorcomm.node.job import JobRunner
from actorcomm.node.life import Life, Setup
from actorcomm.node.options import NodeOptions
from actorcomm.node.process import Starter, spawn_rank
from actorcomm.protocol.joining import Address
from actorcomm.protocol.orders import FAILED, REFUSED

DESCRIPTORS_PER_RANK = 20
AMPLE_DESCRIPTORS = 65_536
JOB_NAME = "ranks"  # in a generated tree


def run_node(options: NodeOptions) -> int:
    """Run supervised ranks until this node's part in the job ends, and return its exit code."""
    with open_console(name := default_name(), options) as console:
        setup = prepare(name, options, console)
        return serve_job(setup, partial(spawn_rank, options, console), stopping_signals())


@contextlib.contextmanager
def open_console(name: str, options: NodeOptions) -> Iterator[Console]:
    """With JSON, an error that ends the node is a record too."""
    console = Console(name, options.log_format, options.log_dir)
    try:
        console.capture()
        yield console
    except Exception as error:
        if not console.is_json:
            raise
        is_ours = isinstance(error, ActorcommError)
        console.release(patient=True)
        console.say(str(error) if is_ours else traceback.format_exc().rstrip(), logging.ERROR)
        console.drain(patient=True)
        sys.exit(REFUSED if is_ours else FAILED)
    finally:
        console.release(patient=False)


def prepare(name: str, options: NodeOptions, console: Console) -> Setup:
    secret = find_secret()
    if options.listen is None:
        return Setup(name, options, secret, listen_for_commands(), console)
    listener = listen_for_nodes(options.listen, options.ports, console.say)
    return Setup(name, options, secret, listener, console)


def listen_for_commands() -> socket.socket:
    """The port of a node that has no `listen`. It lets no other node into the job."""
    return listen_for_nodes(Address(LOOPBACK, 0), None, print)


def default_name() -> str:
    host = re.sub(r"[^A-Za-z0-9-]", "", socket.gethostname().partition(".")[0])[:24]
    return f"{host or 'node'}-{secrets.token_hex(3)}"


def stopping_signals() -> list[int]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]


def serve_job(setup: Setup, start: Starter, stopped_by: Sequence[int]) -> int:
    """A node whose tree is one job, however it comes by its ranks."""
    job = JobRunner(setup.options, setup.console, start)
    return serve(setup, Supervisor([job.child(JOB_NAME)]), job, stopped_by)


def serve(setup: Setup, top: Supervisor, job: JobRunner | None, stopped_by: Sequence[int]) -> int:
    """Run any node to its end, and return its exit code. `job` has a child in `top`."""
    _allow_descriptors(descriptors_for(setup.options.ranks))
    console, life = setup.console, Life(setup, top, job)
    ConsoleLog(console).install()
    if setup.options.metrics is not None and job is not None:
        from actorcomm.node.metrics import serve_metrics

        address = serve_metrics(setup.options.metrics, setup.name, job)
        console.say(f"serving metrics at http://{address}/metrics")
    end = run(life.live(stopped_by))
    console.release(patient=not life.signals)
    console.drain(patient=not life.signals)
    for line in end.last_words:
        console.say(line, logging.ERROR if end.code else logging.INFO)
    if end.last_words:
        console.drain(patient=not life.signals)
    if not life.tree.join():  # Python's exit would wait for the threads that an actor is stuck in.
        if sys.stdout is not None and not life.signals:
            sys.stdout.flush()
        os._exit(end.code)
    return end.code


def descriptors_for(ranks: int) -> int:
    return 256 + DESCRIPTORS_PER_RANK * ranks


def _allow_descriptors(needed: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < needed:
        raise InvalidArgument(
            f"this many ranks need {needed} open files; raise ulimit -n from {hard}"
        )
    # Ranks inherit this, and need a descriptor for each shared buffer of each peer.
    wanted = max(needed, AMPLE_DESCRIPTORS if hard < 0 else min(hard, AMPLE_DESCRIPTORS))
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
