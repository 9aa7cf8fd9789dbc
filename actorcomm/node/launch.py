"""A node whose tree is one group of ranks, as `actorcomm run` starts it."""

import asyncio
import resource
import signal
from collections.abc import Sequence

from actorcomm.actors import Child, Reason, Supervisor, run
from actorcomm.arrays._native import MAX_MEMBERS
from actorcomm.cluster.secret import find_secret
from actorcomm.errors import InvalidArgument, require_count
from actorcomm.node.console import Console
from actorcomm.node.ranks import Interrupt, Ranks
from actorcomm.protocol.job import Job

MAX_LISTED_FAILURES = 10
DESCRIPTORS_PER_RANK = 16
AMPLE_DESCRIPTORS = 65_536


def run_ranks(command: Sequence[str], ranks: int, restarts: int) -> int:
    """Run `command` as that many supervised ranks until the job ends, and return its exit code."""
    if require_count("the number of ranks", ranks, 1) > MAX_MEMBERS:
        raise InvalidArgument(f"a node runs at most {MAX_MEMBERS} ranks; got {ranks}")
    job = Job(ranks, require_count("restarts", restarts, 0))
    _allow_descriptors(256 + DESCRIPTORS_PER_RANK * ranks)
    console = Console()
    interruption = run(_supervise(job, command, find_secret(), console))
    console.drain(patient=interruption is None)
    if interruption is not None:
        console.say(f"the job was stopped by {interruption.name}")
        return 128 + interruption
    if job.exit_code:
        _list_failures(job, console)
        console.drain(patient=True)
    return job.exit_code


async def _supervise(
    job: Job, command: Sequence[str], secret: str, console: Console
) -> signal.Signals | None:
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[Reason] = loop.create_future()
    received: list[signal.Signals] = []
    kwargs = {"name": "ranks", "job": job, "command": command, "secret": secret}
    kwargs |= {"console": console, "on_end": ended.set_result}
    supervisor = Supervisor([Child("ranks", Ranks, kwargs=kwargs, restart="temporary")])

    def interrupt(number: signal.Signals) -> None:
        received.append(number)
        supervisor["ranks"].cast(Interrupt(number))

    async with supervisor:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                loop.add_signal_handler(number, interrupt, number)
        if isinstance(reason := await ended, BaseException):
            raise reason
    return received[0] if received else None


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


def _list_failures(job: Job, console: Console) -> None:
    console.say("the job failed. First cause first:")
    for failure in job.failures[:MAX_LISTED_FAILURES]:
        fate = " (replaced)" if failure.replaced else ""
        console.say(f"  rank {failure.member.rank} {failure.cause}{fate}")
    if len(job.failures) > MAX_LISTED_FAILURES:
        console.say(f"  and {len(job.failures) - MAX_LISTED_FAILURES} more")
