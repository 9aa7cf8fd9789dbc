"""What the end of a job comes to for its caller: the results, or an error."""

import contextlib
import pickle
from collections.abc import Iterable
from typing import Any

import msgspec

from actorcomm.errors import JobFailed
from actorcomm.spawning.papers import RAISED, RETURNED, Crash, Exit, Loss, Verdict


def conclude(verdict: Verdict, exits: Iterable[Exit]) -> list[Any]:
    """Raises `JobFailed`."""
    # An evicted rank may return a result that the survivors do not share.
    lost = {loss.member for loss in verdict.losses}
    results, crashes = {}, {}
    for member, code, left in sorted(exits, key=lambda each: each.member):
        if left.startswith(RETURNED) and code == 0 and member not in lost:
            results[member.rank] = pickle.loads(memoryview(left)[1:])
        elif left.startswith(RAISED):
            crashes[member] = msgspec.msgpack.decode(left[1:], type=Crash)
    if verdict.code == 0:
        return list(results.values())

    fatal = next((i for i, loss in enumerate(verdict.losses) if loss.is_fatal), None)
    if fatal is None:
        text = "\n".join(verdict.last_words) or f"the job ended with code {verdict.code}"
        raise JobFailed(text, results=results)

    def is_cause(loss: Loss) -> bool:
        return loss.member not in crashes or not crashes[loss.member].is_aftermath

    # A rank that fails on hearing of a loss is not to blame, even if the lost one was replaced.
    loss = next(filter(is_cause, verdict.losses[fatal::-1]), verdict.losses[fatal])
    rank, story = loss.member.rank, "\n".join(verdict.last_words)
    if (crash := crashes.get(loss.member)) is None:
        raise JobFailed(f"rank {rank} {loss.cause}\n\n{story}", rank, results=results)
    text = f"rank {rank} failed with {crash.summary}\n\n{crash.traceback}\n{story}"
    raise JobFailed(text, rank, crash.traceback, results) from _copy_of(crash)


def _copy_of(crash: Crash) -> BaseException | None:
    with contextlib.suppress(Exception):  # Many exceptions cannot be built again from their args.
        if isinstance(error := pickle.loads(crash.pickled or b""), BaseException):
            return error
    return None
