"""The loop over the rounds. To the trainers' engine, each round is one step."""

import contextlib
import copy
import itertools
import logging
import math
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from actorcomm.actors.platform import this_thread
from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.noise import seed_of
from actorcomm.comm.operation import Operation
from actorcomm.errors import CheckpointError, InvalidArgument, name_ranks, require_count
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
from actorcomm.training.sites.common import CommonModel
from actorcomm.training.sites.plans import Plan
from actorcomm.training.sites.replies import Call, Outcome, Reply
from actorcomm.training.sites.round import BaseRound
from actorcomm.training.sites.stand_in import StandIn
from actorcomm.training.sites.work import Work
from actorcomm.training.sources import Cursor, Sampling, Source

log = logging.getLogger("actorcomm")

OPTIONS = tuple(CommonOptions.__annotations__)
MAX_MISSED_ROUNDS = 1000  # in a row. After that, the others wait for the site.

_CATCHING_UP = (
    "this replacement is passing through calls of rounds() that the others have finished. Make one "
    "call of rounds(), and put collectives inside its loop."
)
_MAY_BE_LATE = (
    "with a deadline, a late site may be rounds behind, and could not take part. Make this call "
    "after the loop over rounds(), or between two such loops."
)


class Sites(Engine, ABC):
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
        super().__init__(comm, self._make_replica(model, optimizer, scheduler), checked, extra)
        self._plan = plan
        self._take_own_options(model, options)
        # Some optimizers, such as Adagrad, have state from the start.
        self._first_moments = copy.deepcopy(self._replica.learner.export()["moments"])
        self._common = CommonModel(
            comm, self._replica, self._stepper, checked, self.outer_optimizer
        )
        self._gradients: GradientSum | None = None
        self._updates = itertools.count(1)
        self._unseen: deque[Outcome] = deque()  # of rounds that have ended, but not for the user
        self._closes_at: float | None = None  # the deadline of a round that is open
        self._is_looping = False
        # Sites may differ in what is theirs alone, such as batch_size.
        saves = "" if checked.checkpoint_dir is None else f", every {checked.checkpoint_every}"
        self._door = (
            f"a round of trainer {self._stepper.model} ({plan}, seed={checked.seed}, "
            f"outer={type(self.outer_optimizer).__name__}, codec={checked.codec}{saves}, "
            f"{self._describe_model()})"
        )

    @abstractmethod
    def _make_replica(self, model: Any, optimizer: Any, scheduler: Any) -> Replica: ...

    def _take_own_options(self, model: Any, options: Mapping[str, Any]) -> None:
        """Those that only this kind of model has."""

    def _blank(self, learner: dict[str, Any]) -> dict[str, Any]:
        """A learner's export with its settings, but without what it remembers of gradients."""
        return learner | {"moments": self._first_moments}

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
        if self._has_stepped and end.is_reached(cursor) and not self._replay.is_behind:
            warnings.warn(
                f"there are no rounds left after {cursor.step}: max_rounds counts from the start "
                "of training",
                stacklevel=3,
            )
        return Script(self._loop(kind, source, end), self._check_may_step)

    def _loop(self, kind: type[BaseRound[Any]], source: Source | None, end: End) -> Iterator[Any]:
        self._stepper.stopwatch.stop()
        with contextlib.ExitStack() as stack:
            if source is not None:
                stack.callback(source.close)
            stack.callback(self._note_looping, False)
            while True:
                if not (self._is_synced or self._unseen):
                    yield from self._sync(end)
                yield from self._catch_up(end)
                self._note_looping(True)
                if self._unseen and self._unseen[0].number < end.step:
                    yield self._recount(kind, self._unseen[0])
                elif end.is_reached(self._stepper.cursor):
                    self._replay.finish(end)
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
        self._is_synced, self._closes_at = False, None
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
            yield from self._sync(end)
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
        yield from outcome(stepper.ask(Import(stepper.model, self._blank(state))))

    # What differs from a trainer's steps.

    def _count_steps_seen(self) -> int:
        return self._stepper.cursor.step - len(self._unseen)

    def _check_committed(self) -> None:
        if self._stepper.unfinished is not None:
            raise InvalidArgument(
                f"round {self._stepper.unfinished} has not committed. Run `for ... in round` to "
                "its end before going on."
            )

    def _note_looping(self, is_looping: bool) -> None:
        self._is_looping = is_looping
        self._note_whether_behind()

    def _note_whether_behind(self) -> None:
        why = _MAY_BE_LATE if self._is_looping and self._plan.deadline is not None else None
        if self._has_state:
            self._comm._custody.out_of_step = _CATCHING_UP if self._replay.is_alone else why

    def _sync(self, end: End | None) -> Waits[None]:
        if not self._has_state:
            self._common.begin()
        yield from super()._sync(end)

    def _conditions(self) -> dict[str, object]:
        outer = type(self.outer_optimizer).__name__
        return {"the plan": repr(self._plan), "seed": self._options.seed, "the outer rule": outer}

    def _export(self) -> dict[str, Any]:
        """It holds nothing that a late site's own thread is changing."""
        state = super()._export()
        learner = state["learner"] | {"params": state["learner"]["params"] | self._common.weights}
        return state | {
            "learner": learner if self._plan.keeps_optimizer_state else self._blank(learner),
            "common": self._common.export(),
            "unseen": [tuple(each) for each in self._unseen],  # They are not in `extra` yet.
        }

    def _load_model(self, state: Mapping[str, Any]) -> Waits[None]:
        self._check_kind(state)
        yield from super()._load_model(state)
        yield from self._common.load(state["common"])

    def _load(self, state: Mapping[str, Any]) -> Waits[None]:
        yield from super()._load(state)
        self._unseen = deque(Outcome(*each) for each in state["unseen"])

    def _check_kind(self, state: Mapping[str, Any]) -> None:
        outer = state["conditions"].get("the outer rule")
        if outer != (own := type(self.outer_optimizer).__name__):
            what = (
                "that takes steps, not rounds" if outer is None else f"whose outer rule is {outer}"
            )
            raise CheckpointError(
                f"the checkpoint in {self._options.checkpoint_dir} is of a trainer {what}, and "
                f"this is {type(self).__name__} with {own}. Give it another checkpoint_dir."
            )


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
