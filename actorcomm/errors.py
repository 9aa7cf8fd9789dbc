"""The error types. Every one derives from `ActorcommError`, and `Drained` is no error."""

import contextlib
from collections.abc import Iterable, Mapping

LEFT = "left the job"  # the cause of a departure in good order


class ActorcommError(Exception):
    """The base of every error that actorcomm raises."""


class InvalidArgument(ActorcommError, ValueError):
    """A call was refused before it changed anything."""


class Disconnected(ActorcommError):
    """This rank could not join its job or has left it, or a node could not be reached."""


class NoQuorum(Disconnected):
    """This rank's node cannot reach enough of the others, so its side of the job must not go on."""


class Evicted(Disconnected):
    """The job has gone on without this rank's node, which will join again with new ranks."""


class Unavailable(InvalidArgument):
    """A library or a GPU that was asked for is not there. The message says how to get it."""


class Mismatch(ActorcommError):
    """Ranks disagreed about a call. It raised on all of them, and the job can go on."""


class StateLost(ActorcommError):
    """No living rank holds the state that `sync` had to hand over."""


class CheckpointError(ActorcommError):
    """A checkpoint could not be saved or restored. It raised on all ranks."""


class MembershipChanged(ActorcommError):
    """An operation could not commit, because the ranks in `lost` are gone."""

    def __init__(self, operation: str, causes: Mapping[int, str]) -> None:
        super().__init__(operation, dict(causes))
        self.lost: tuple[int, ...] = tuple(sorted(causes))

    def __str__(self) -> str:
        operation, causes = self.args
        # Causes are kept in the order in which they happened, so the first one is read first.
        why = "; ".join(f"rank {rank} {cause}" for rank, cause in causes.items())
        advice = "To go on with the remaining ranks, catch this error and call sync()."
        if set(causes.values()) == {LEFT}:
            advice = f"Check that all ranks make the same calls. {advice}"
        return f"{operation} did not commit: {why}. Its buffers are untouched. {advice}"


class Drained(SystemExit):
    """This rank has left the job at a `sync`, as it was asked to. It exits with 0 unless caught."""

    def __init__(self) -> None:
        super().__init__(0)


class JobFailed(ActorcommError):
    """A job that was started from Python did not end well.

    `rank` is the first cause, or None if no rank was. If it raised, `traceback` is its own and
    `__cause__` a copy of its exception. `results` has what other ranks returned, by rank.
    """

    def __init__(
        self,
        text: str,
        rank: int | None = None,
        traceback: str = "",
        results: Mapping[int, object] | None = None,
    ) -> None:
        super().__init__(text)
        self.rank, self.traceback, self.results = rank, traceback, dict(results or {})


class ActorDied(ActorcommError):
    """A call failed because its actor ended, or was not running.

    `delivered` is false if the actor never saw the message, and true if the outcome is unknown.
    """

    def __init__(self, name: str, reason: str | BaseException, delivered: bool) -> None:
        super().__init__(name, reason, delivered)
        self.name, self.reason, self.delivered = name, reason, delivered

    def __str__(self) -> str:
        if self.reason == "noproc":
            return f"actor {self.name!r} is not running, so it did not get the message"
        if self.reason == "nodedown":
            fate = "may or may not have got" if self.delivered else "did not get"
            why = f": {self.__cause__}" if self.__cause__ else ""
            return f"actor {self.name!r} {fate} the message, as its node is down (nodedown){why}"
        when = "while handling" if self.delivered else "before it got to"
        return f"actor {self.name!r} ended ({describe_reason(self.reason)}) {when} the message"


class RemoteError(ActorcommError):
    """An exception on another node, of which only text travels."""

    def __init__(self, type_name: str, text: str, traceback: str = "") -> None:
        super().__init__(type_name, text, traceback)
        self.type_name, self.text, self.traceback = type_name, text, traceback
        if traceback:
            self.add_note(f"On its own node:\n{traceback.rstrip()}")

    def __str__(self) -> str:
        return f"{self.type_name}: {self.text}" if self.text else self.type_name


class CallTimeout(ActorcommError, TimeoutError):
    """An answer did not come in time. `delivered` means what it does on `ActorDied`."""

    def __init__(self, text: str, delivered: bool = True) -> None:
        super().__init__(text)
        self.delivered = delivered


class CallCycle(InvalidArgument):
    """A call was not made, because its actor waits for the caller. `names` goes once around."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = tuple(names)
        super().__init__(self.names)

    def __str__(self) -> str:
        if len(self.names) == 2:
            return f"actor {self.names[0]!r} cannot call itself; use cast()"
        return (
            f"these actors would wait for each other for ever: {' -> '.join(self.names)}. "
            "Use cast() for one of the calls, or make it in a task from spawn()."
        )


class MailboxFull(ActorcommError):
    """A message was not sent, because its actor's mailbox is at its limit."""


class Refuse(ActorcommError):
    """Raise this in `Actor.handle` to fail one call without crashing the actor."""

    def __init__(self, reason: object, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else str(self.reason)


class Ignore(ActorcommError):
    """Raise this in `Actor.on_start` to stay listed as not running, which is no failure."""


class StartFailed(ActorcommError):
    """A supervisor could not start one of its children, and has stopped the earlier ones."""


class SupervisorGaveUp(ActorcommError):
    """Children ended more often than `max_restarts` allows, so the supervisor stopped them all."""


def printable(text: str) -> str:
    """With escapes for whatever a terminal would obey or hide."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def describe_reason(reason: str | BaseException) -> str:
    """Say in one phrase why something ended."""
    if isinstance(reason, str):
        return reason
    return f"{type(reason).__name__}: {reason}" if str(reason) else type(reason).__name__


def install_command(extra: str) -> str:
    return f"`pip install '.[{extra}]'` in a clone of actorcomm"


def count_of(number: int, noun: str) -> str:
    """Write "1 rank" or "2 ranks"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def name_ranks(ranks: Iterable[int]) -> str:
    """Write "rank 1" or "ranks 1, 2"."""
    numbers = [str(rank) for rank in ranks]
    return f"rank{'s' if len(numbers) != 1 else ''} {', '.join(numbers)}"


def require_choice(what: str, value: object, choices: Iterable[str]) -> None:
    """Refuse a value that is not one of the choices, and list them."""
    valid = list(choices)
    if not isinstance(value, str) or value not in valid:
        raise InvalidArgument(f"{what} must be one of {', '.join(valid)}; got {value!r}")


def require_count(what: str, value: object, minimum: int) -> int:
    """Return the value as an int, or refuse it if it is not a whole number or is too small."""
    index = getattr(value, "__index__", None)
    if index is None or isinstance(value, bool) or index() < minimum:
        raise InvalidArgument(f"{what} must be a whole number, {minimum} or more; got {value!r}")
    return int(index())


def require_number(what: str, value: object, minimum: float, *, above: bool = False) -> float:
    """Return the value as a float, or refuse it if it is not a number or is too small."""
    if not isinstance(value, bool | str) and hasattr(value, "__float__"):
        with contextlib.suppress(OverflowError, TypeError, RuntimeError, ValueError):
            number = float(value)
            if number > minimum or (number == minimum and not above):
                return number
    bound = f"above {minimum:g}" if above else f"{minimum:g} or more"
    raise InvalidArgument(f"{what} must be a number, {bound}; got {value!r}")
