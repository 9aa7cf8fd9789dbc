"""Plans: several collectives that depend on each other, as one operation."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from actorcomm.arrays.dtypes import OPS, DType, kernel_for, native, result_dtype
from actorcomm.arrays.layout import as_array
from actorcomm.comm import bundles, collectives, exchanges, reductions
from actorcomm.comm.exchanges import describe, fit_text
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import Party, Pending, Raised, Steps, Task
from actorcomm.comm.survey import survey
from actorcomm.errors import InvalidArgument, require_choice
from actorcomm.schedules import ordering
from actorcomm.schedules.network import Link, Pair
from actorcomm.schedules.pattern import Kind, Pattern
from actorcomm.transports.shm import ALGORITHM

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast")
COPY_BYTES_PER_S = 5e9  # Fusing pays while copying an array takes less than an exchange of nothing.
EXCHANGE_S = 20e-6  # what Python adds to each


@dataclass(frozen=True)
class Call:
    """A collective in a plan. `x` is an array, or the name of the call whose result it takes.

    `after` names further calls that must come first.
    """

    collective: str
    x: Any
    _: KW_ONLY
    op: str = "sum"
    root: int | None = None
    after: Collection[str] = ()


class PlannedStep(NamedTuple):
    """One exchange of a plan, for the calls in `names`, with its predicted `seconds`."""

    names: tuple[str, ...]  # several, if they are fused
    collective: str
    nbytes: int
    algorithm: str
    seconds: float  # predicted


@dataclass(frozen=True)
class Plan:
    """What `comm.plan()` gives, the same on all members. `links` were measured, by pair of
    nodes."""

    steps: tuple[PlannedStep, ...]
    links: Mapping[Pair, Link]
    _run: Callable[[], Operation[dict[str, Any]]] = field(repr=False, compare=False)

    @property
    def seconds(self) -> float:
        """The predicted time of all `steps`."""
        return sum(step.seconds for step in self.steps)

    def run(self) -> Operation[dict[str, Any]]:
        """Run it, all or nothing, on what its arrays hold now. Results come by name."""
        return self._run()

    def __str__(self) -> str:
        lines = [
            f"{'':3} {'collective':14} {'bytes':>13}  {'algorithm':12} {'predicted':>12}  calls"
        ]
        for number, (names, collective, nbytes, algorithm, seconds) in enumerate(self.steps, 1):
            figures = f"{nbytes:13,}  {algorithm:12} {seconds * 1e3:9.3f} ms"
            lines.append(f"{number:3} {collective:14} {figures}  {', '.join(names)}")
        lines.append(f"{'':3} {'in all':42} {self.seconds * 1e3:9.3f} ms")
        for (a, b), (latency_s, rate) in self.links.items():
            where = f"within node {a}" if a == b else f"nodes {a} and {b}"
            lines.append(f"    {where}: {latency_s * 1e6:,.0f} µs, {rate / 1e6:,.0f} MB/s")
        return "\n".join(lines)


class _Form(NamedTuple):
    """Of an array on each member. A reduce-scatter's shares may differ."""

    dtype: DType
    shapes: list[tuple[int, ...]]


class Draft:
    """The calls, checked. `start` runs an operation as the communicator's own calls do."""

    def __init__(
        self,
        calls: Mapping[str, Call],
        members: tuple[int, ...],
        start: Callable[[Pending], Operation[Any]],
    ) -> None:
        is_valid = isinstance(calls, Mapping) and all(isinstance(name, str) for name in calls)
        if not is_valid or not all(isinstance(call, Call) for call in calls.values()):
            raise InvalidArgument("a plan takes a dict from names to actorcomm.Call objects")
        self._calls, self._members, self._start = dict(calls), members, start
        self._after = {name: _earlier(call) for name, call in calls.items()}
        self._patterns: dict[str, Pattern] = {}
        forms: dict[str, _Form] = {}
        texts = []
        for name in ordering.in_order(self._after):
            call = calls[name]
            try:
                given = forms[call.x] if isinstance(call.x, str) else self._form_of(call.x)
                self._patterns[name], forms[name] = self._work_out(call, given)
            except InvalidArgument as error:
                raise InvalidArgument(f"call {name!r}: {error}") from None
            x = call.x if isinstance(call.x, str) else describe(given.dtype, given.shapes[0])
            options = f"{call.op}, root={call.root}, after={self._after[name]}"
            texts.append(f"{name}={call.collective}({x}, {options})")
        self._signature = fit_text(f"plan({', '.join(sorted(texts))})")

    def planning(self) -> Pending:
        return Pending(Operation(self._signature), self._plan, None)

    def _form_of(self, x: object) -> _Form:
        array = as_array(x, "x")
        return _Form(native(array.dtype), [array.shape] * len(self._members))

    def _work_out(self, call: Call, given: _Form) -> tuple[Pattern, _Form]:
        require_choice("collective", call.collective, COLLECTIVES)
        require_choice("op", call.op, OPS)
        (dtype, (shape, *others)), size = given, len(self._members)
        if any(other != shape for other in others):
            raise InvalidArgument(f"{call.x!r} gives shares of different lengths; pad its axis 0")
        nbytes = math.prod(shape) * dtype.itemsize
        if call.collective == "all_gather":
            return collectives.even_gather(nbytes, size, "auto"), _Form(
                dtype, [(size, *shape)] * size
            )
        if call.collective == "broadcast":
            root = collectives.check_member("root", call.root, self._members)
            return Pattern(
                Kind.ALL_GATHER, tuple(nbytes * (m == root) for m in self._members)
            ), given
        kernel_for(call.op, dtype)
        result = result_dtype(call.op, dtype)
        if call.collective == "all_reduce":
            pattern = reductions.reduction_of(call.op, dtype, shape, "auto").pattern
            return pattern, _Form(result, given.shapes)
        pattern, shapes = reductions.row_shares(shape, result, call.op, "auto", size)
        return pattern, _Form(result, shapes)

    def _plan(self, party: Party) -> Steps:
        if party.ranks != self._members:
            return (yield collectives.outdated("plan", party))
        yield exchanges.fixed(party, self._signature, exchanges.nothing_but(None))
        if not party.planner.network.measured:
            yield from survey(party, to_its_end=True)
        worth_fusing = (party.planner.predict(exchanges.NO_MOVE)[1] + EXCHANGE_S) * COPY_BYTES_PER_S
        items = {}
        for name, pattern in self._patterns.items():
            fuses = pattern.kind is Kind.ALL_REDUCE and pattern.nbytes <= worth_fusing
            kind = (pattern.op, pattern.dtype) if fuses else None
            items[name] = ordering.Item(self._after[name], kind, pattern.nbytes)
        steps = tuple(self._predict(names, party) for names in ordering.order(items))

        def run() -> Operation[dict[str, Any]]:
            operation: Operation[Any] = Operation(self._signature)
            return self._start(Pending(operation, lambda party: self._run(steps, party), None))

        return Plan(steps, dict(party.planner.network.measured), run)

    def _predict(self, names: list[str], party: Party) -> PlannedStep:
        pattern, nbytes = self._patterns[names[0]], sum(self._patterns[n].nbytes for n in names)
        seconds = EXCHANGE_S
        if len(names) > 1:
            pattern = Pattern(Kind.ALL_REDUCE, (nbytes,), pattern.dtype, pattern.op)
            seconds += nbytes / COPY_BYTES_PER_S
        algorithm, moving_s = party.planner.predict(pattern)
        collective = self._calls[names[0]].collective
        algorithm = ALGORITHM if party.is_local else algorithm
        return PlannedStep(tuple(names), collective, nbytes, algorithm, seconds + moving_s)

    def _run(self, steps: Sequence[PlannedStep], party: Party) -> Steps:
        if party.ranks != self._members:
            error = InvalidArgument(f"this plan is for ranks {self._members}; make it again")
            return (
                yield exchanges.fixed(party, self._signature, exchanges.nothing_but(Raised(error)))
            )
        results: dict[str, Any] = {}
        if not steps or steps[0].collective != "all_reduce":  # Only those carry the signature.
            yield exchanges.fixed(party, self._signature, exchanges.nothing_but(None))
        for step in steps:
            calls = [self._calls[name] for name in step.names]
            inputs = [results[c.x] if isinstance(c.x, str) else c.x for c in calls]
            if step.collective == "all_reduce":
                op, signature = calls[0].op, fit_text(f"{step.names[0]} of {self._signature}")
                bundle = bundles.Bundle(inputs, op)
                made = yield from bundles.reduce_bundle(bundle, op, "auto", None, signature, party)
            else:
                made = [(yield from self._task(calls[0], inputs[0], party).procedure(party))]
            results.update(zip(step.names, made, strict=True))
        return {name: results[name] for name in self._calls}

    def _task(self, call: Call, x: object, party: Party) -> Task:
        if call.collective == "all_gather":
            return collectives.all_gather(x, "auto")
        if call.collective == "reduce_scatter":
            return reductions.reduce_scatter(x, call.op, "auto")
        return collectives.broadcast(x, call.root, "auto", party.ranks[party.place], party.ranks)


def _earlier(call: Call) -> list[str]:
    after = [call.after] if isinstance(call.after, str) else call.after
    if not isinstance(after, Collection) or not all(isinstance(name, str) for name in after):
        raise InvalidArgument(f"after must be a list of the names of other calls; got {after!r}")
    return sorted({*after, *([call.x] if isinstance(call.x, str) else [])})
