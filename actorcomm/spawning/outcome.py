"""What the end of a job comes to for its caller: the results, or an error."""

import contextlib
import pickle
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from actorcomm.errors import JobFailed
from actorcomm.protocol.messages import Member
from actorcomm.spawning.papers import RAISED, RETURNED, Crash, Exit, Loss, Verdict


def conclude(verdict: Verdict, exits: Iterable[Exit]) -> list[Any]:
    """Raises `JobFailed`."""
    # An evicted rank may return a result that the survivors do not share.
    lost = {loss.member for loss in verdict.losses}
    results, crashes = {}, {}
    for member, code, left in sorted(exits, key=lambda each: each.member):
        if member.incarnation < verdict.incarnation:
            continue
        if left.startswith(RETURNED) and code == 0 and member not in lost:
            results[member.rank] = pickle.loads(memoryview(left)[1:])
        elif left.startswith(RAISED):
            crashes[member] = msgspec.msgpack.decode(left[1:], type=Crash)
    if verdict.code == 0:
        return list(results.values())
    story = "\n".join(verdict.last_words) or f"the job ended with code {verdict.code}"
    if (loss := _first_cause(verdict.losses, crashes)) is None:
        raise JobFailed(story, results=results)
    rank = loss.member.rank
    if (crash := crashes.get(loss.member)) is None:
        raise JobFailed(f"rank {rank} {loss.cause}\n\n{story}", rank, results=results)
    text = f"rank {rank} failed with {crash.summary}\n\n{crash.traceback}\n{story}"
    raise JobFailed(text, rank, crash.traceback, results) from _copy_of(crash)


def _first_cause(losses: Sequence[Loss], crashes: Mapping[Member, Crash]) -> Loss | None:
    fatal = [loss for loss in losses if loss.is_fatal]
    # A job that outlives kills has failed by a later exception, if there is one.
    likely = [loss for loss in fatal if loss.member in crashes or not loss.is_survivable] or fatal
    if not likely:
        return None
    # A rank that fails on hearing of a loss is not to blame, even if the lost one was replaced.
    # One that disconnects on its way out may fail later, or even while all are being stopped.
    first, lost = losses.index(likely[0]), {loss.member for loss in losses}
    stopped = [Loss(member, "was stopped", True) for member in crashes if member not in lost]
    for loss in [*losses[first::-1], *likely[1:], *stopped]:
        if loss.member not in crashes or not crashes[loss.member].is_aftermath:
            return loss
    return likely[0]


def _copy_of(crash: Crash) -> BaseException | None:
    with contextlib.suppress(Exception):  # Many exceptions cannot be built again from their args.
        if isinstance(error := pickle.loads(crash.pickled or b""), BaseException):
            return error
    return None
