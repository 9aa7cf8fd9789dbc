"""The loop over the rounds. To a `Boundary`, each round is one step."""

import contextlib
import itertools
import logging
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from actorcomm.actors.platform import this_thread
from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.noise import seed_of
from actorcomm.comm.operation import Operation
from actorcomm.errors import InvalidArgument, name_ranks, require_count
from actorcomm.optim import SGD
from actorcomm.optim.actor import Export, Import, Update
from actorcomm.optim.rules import Rule
from actorcomm.rank.communicator import Communicator
from actorcomm.training.engine import Engine, check_comm
from actorcomm.training.gradients import GradientSum
from actorcomm.training.options import CommonOptions, Options
from actorcomm.training.replay import End
from actorcomm.training.replica import Replica
from actorcomm.training.script import Script, Waits, outcome
from actorcomm.training.sites.plans import Plan
from actorcomm.training.sites.replies import Call, Outcome, Reply
from actorcomm.training.sites.round import BaseRound
from actorcomm.training.sites.stand_in import StandIn
from actorcomm.training.sites.state import SiteState
from actorcomm.training.sites.work import Work
from actorcomm.training.sources import Cursor, Sampling, Source

log = logging.getLogger("actorcomm")

OPTIONS = tuple(CommonOptions.__annotations__)
MAX_MISSED_ROUNDS = 1000  # in a row. After that, the others wait for the site.

_MAY_BE_LATE = (
    "with a deadline, a late site may be rounds behind, and could not take part. Make this call "
    "after the loop over rounds(), or between two such loops."
)


class Sites(Engine, ABC):
    _state: SiteState
    _known_options: tuple[str, ...] = OPTIONS

    def __init__(
        self,
        comm: Communicator,
        model: Any,
        optimizer: Any,
        scheduler: Any,
        plan: Plan,
        batch_size: int,
        outer: Rule | None,
        extra: dict[Any, Any] | None,
        options: Mapping[str, Any],
    ) -> None:
        check_comm(comm)
        if unknown := [name for name in options if name not in self._known_options]:
            raise InvalidArgument(
                f"{type(self).__name__} has no option {unknown[0]!r}; it has "
                f"{', '.join(self._known_options)}, and those in its signature"
            )
        self.outer_optimizer = _check_outer(outer, optimizer)
        size = require_count("batch_size", batch_size, 1)
        checked = Options.of(
            {n: options[n] for n in OPTIONS if n in options} | {"global_batch": size}
        )
        replica = self._make_replica(model, optimizer, scheduler)
        state = SiteState(comm, replica, checked, extra, plan, self.outer_optimizer)
        super().__init__(comm, state)
        self._plan, self._common, self._unseen = plan, state.common, state.unseen
        self._take_own_options(model, options)
        self._gradients: GradientSum | None = None
        self._updates = itertools.count(1)
        self._closes_at: float | None = None  # the deadline of a round that is open

    @abstractmethod
    def _make_replica(self, model: Any, optimizer: Any, scheduler: Any) -> Replica: ...

    def _take_own_options(self, model: Any, options: Mapping[str, Any]) -> None:
        """Those that only this kind of model has."""

    def _sampling(self, drop_last: bool) -> Sampling:
        options = self._options
        seed = seed_of("site", options.seed, self._comm.rank)
        return Sampling(options.global_batch, options.shuffle, seed, bool(drop_last))

    def _has_batches(self, n_samples: int, drop_last: bool) -> bool:
        if drop_last and 0 < n_samples < (size := self._options.global_batch):
            raise InvalidArgument(
                f"drop_last leaves rank {self._comm.rank} no batch: its {n_samples} samples are "
                f"fewer than batch_size={size}. Give this site a smaller one."
            )
        return n_samples > 0

    def _rounds(
        self, kind: type[BaseRound[Any]], source: Source | None, max_rounds: int
    ) -> Script[Any]:
        """A site without data has no source."""
        end, cursor = (
            End(math.inf, require_count("max_rounds", max_rounds, 0)),
            self._stepper.cursor,
        )
        if self._has_stepped and end.is_reached(cursor) and not self._boundary.replay.is_behind:
            warnings.warn(
                f"there are no rounds left after {cursor.step}: max_rounds counts from the start "
                "of training",
                stacklevel=3,
            )
        return Script(self._loop(kind, source, end), self._check_may_step)

    def _loop(self, kind: type[BaseRound[Any]], source: Source | None, end: End) -> Iterator[Any]:
        boundary, why = self._boundary, None if self._plan.deadline is None else _MAY_BE_LATE
        self._stepper.stopwatch.stop()
        with contextlib.ExitStack() as stack:
            if source is not None:
                stack.callback(source.close)
            stack.callback(boundary.bar_operations, None)
            while True:
                if not (boundary.is_synced or self._unseen):
                    yield from boundary.sync(end)
                yield from boundary.catch_up(end)
                boundary.bar_operations(why)
                if self._unseen and self._unseen[0].number < end.step:
                    yield self._recount(kind, self._unseen[0])
                elif end.is_reached(self._stepper.cursor):
                    boundary.finish(end)
                    return
                else:
                    yield self._begin(kind, source, end)

    # A round.

    def _begin(self, kind: type[BaseRound[Any]], source: Source | None, end: End) -> BaseRound[Any]:
        comm, replica, stepper = self._comm, self._replica, self._stepper
        stepper.stopwatch.begin_step(stepper.cursor.step)
        replica.begin_step()
        self._common.take_in(trained := replica.trained())
        if trained is not stepper.sums.params:
            stepper.sums = GradientSum(trained, comm.shared_empty, False)
        call, work, has_data = self._open(), self._new_work(), source is not None
        rate = None if stepper.logbook is None else replica.learning_rate()
        stand_in = None
        if self._plan.deadline is not None:
            stand_in = StandIn(comm._tree, partial(self._stand_in, call, has_data, end))

        def script(round_: BaseRound[Any]) -> Iterator[Any]:
            if source is not None and comm.rank in call.sampled:
                batches = self._plan.batches(source, call.number)
                yield from work.run(
                    source, batches, lambda: stand_in is not None and stand_in.has_stepped_in
                )
            if stand_in is not None:
                yield from stand_in.dismiss()
            if is_in_time := not self._unseen:
                weight = work.weight / self._plan.local_epochs
                yield from self._close(call, Reply(True, False, has_data, weight, work.loss))
            self._common.give_out()
            if work.weight and not self._plan.keeps_optimizer_state:
                yield from self._reset_optimizer()
            stepper.note_end(call.number, work.samples, work.samples, work.weight)
            if is_in_time:
                self._log_round(rate)
            yield from self._reveal(round_)

        stepper.unfinished, self._has_stepped = call.number, True
        return kind(call.number, call.sampled, work, script)

    def _recount(self, kind: type[BaseRound[Any]], missed: Outcome) -> BaseRound[Any]:
        """So that the user's code between two rounds runs as often here as on the others."""
        self._stepper.unfinished = missed.number
        return kind(missed.number, missed.sampled, self._new_work(), self._reveal)

    def _open(self) -> Call:
        index, members = self._stepper.cursor.step, self._comm.members
        if self._closes_at is None and self._plan.deadline is not None:
            self._closes_at = this_thread.platform.now() + self._plan.deadline
        return Call(index, members, self._plan.sample(self._options.seed, index, members))

    def _close(self, call: Call, reply: Reply) -> Waits[None]:
        self._boundary.is_synced, self._closes_at = False, None
        result = yield from self._common.close(call, reply)
        self._unseen.append(result)
        if not result.is_hopeless:
            self._stepper.cursor = Cursor(call.number + 1)
            if self._comm.rank == self._comm.leader:
                _warn_of_trouble(result)

    def _log_round(self, learning_rate: float | None) -> None:
        """The one that has just closed. A sync must not come first, so a stand-in does it too."""
        logbook, result = self._stepper.logbook, self._unseen[-1]
        if logbook is not None and not result.is_hopeless:
            loss = result.loss if result.weights else None
            logbook.note_step(result.number, {"loss": loss, "learning_rate": learning_rate})

    def _reveal(self, round_: BaseRound[Any]) -> Iterator[Any]:
        result, self._stepper.unfinished = self._unseen.popleft(), None
        round_._show(result)
        if result.is_hopeless:
            raise InvalidArgument(
                f"round {result.number} has a total weight of zero: no site has a sample with any "
                "weight. The model is unchanged. Give at least one site data."
            )
        yield from ()

    def _stand_in(self, call: Call, has_data: bool, end: End, stand_in: StandIn) -> Waits[None]:
        """Replies at each deadline that the site is late, until the user's thread is back."""
        moment = self._closes_at
        while moment is not None and (yield from stand_in.waits_until(moment)):
            yield from self._close(call, Reply(is_late=True, has_data=has_data))
            self._log_round(None)
            if self._unseen[-1].is_hopeless or len(self._unseen) >= MAX_MISSED_ROUNDS:
                return
            yield from self._boundary.sync(end)
            if end.is_reached(self._stepper.cursor):
                return
            call = self._open()
            moment = self._closes_at if self._comm.rank in call.sampled else -math.inf

    # The site's own optimizer.

    def _new_work(self) -> Work:
        sums = self._stepper.sums
        if self._plan.deadline is None:
            self._gradients = sums
        elif self._gradients is None or self._gradients.params is not sums.params:
            # A stand-in uses the others while the user's thread uses these.
            self._gradients = GradientSum(sums.params, self._comm.shared_empty, False)
        return Work(self._replica, self._gradients, self._update, self._stepper.stopwatch)

    def _update(self, gradients: Mapping[str, Array]) -> Operation[Any]:
        stepper, count = self._stepper, next(self._updates)
        update = Update(stepper.model, count, gradients, 1.0, self._options.clip_norm)
        asked: Operation[Any] = stepper.ask(update)
        return asked

    def _reset_optimizer(self) -> Waits[None]:
        stepper = self._stepper
        state = yield from outcome(stepper.ask(Export(stepper.model)))
        yield from outcome(stepper.ask(Import(stepper.model, self._state.blank(state))))


def _check_outer(outer: object, inner: object) -> Rule:
    if outer is None:
        return SGD(lr=1.0)  # which makes the common model the mean of the sites' own
    if not isinstance(outer, Rule) or outer is inner:
        raise InvalidArgument(
            "outer_optimizer must be one of ours, and not the sites' own optimizer: for example "
            f"actorcomm.optim.SGD(lr=0.7, momentum=0.9, nesterov=True); got {outer!r}"
        )
    return outer


def _warn_of_trouble(result: Outcome) -> None:
    if result.late:
        log.warning(
            "round %d has ended without the late %s", result.number, name_ranks(result.late)
        )
    if result.skipped:
        why = (
            "a site's model is not finite" if result.weights else "no site with any weight replied"
        )
        log.warning("round %d is skipped, since %s", result.number, why)
