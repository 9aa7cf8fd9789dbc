"""Takes steps, and keeps the state whole, where each rank holds only a part of it.

Pieces change only in the update, and everyone who holds one makes that. So whatever dies, the
survivors have the state of the last commit, or know that a piece is gone.
"""

import asyncio
import itertools
import logging
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from actorcomm.actors.platform import this_thread
from actorcomm.arrays import sides
from actorcomm.arrays.dtypes import Array
from actorcomm.errors import MembershipChanged, StateLost
from actorcomm.optim.actor import Import
from actorcomm.optim.learner import copy_beside
from actorcomm.rank.communicator import Communicator
from actorcomm.training.batches import Dealer
from actorcomm.training.checkpoints import Incomplete, Keeper, OwnShards, Saved
from actorcomm.training.evaluation import Evaluation
from actorcomm.training.gradients import GradientSum
from actorcomm.training.memory import bytes_in
from actorcomm.training.options import Options
from actorcomm.training.recovery import recover, sum_named
from actorcomm.training.replica import Replica
from actorcomm.training.script import Waits, outcome
from actorcomm.training.sharded import moving, transfers
from actorcomm.training.sharded.pieces import Piece, copy_to_host
from actorcomm.training.sharded.scheme import Scheme
from actorcomm.training.share import Share
from actorcomm.training.step import BaseStep
from actorcomm.training.stepping import Check, Reduced, Stepper, describe_end
from actorcomm.training.streams import alone_on_the_gpu
from actorcomm.training.tally import Tally

log = logging.getLogger("actorcomm")

POLL_S = 0.05
GRACE_S = 5.0  # for word that a replacement is on its way


class ShardedStepper(Stepper):
    is_sharded = True

    def __init__(
        self, comm: Communicator, replica: Replica, options: Options, scheme: Scheme
    ) -> None:
        self._scheme = scheme
        super().__init__(comm, replica, options, scheme.learner, scheme.teams)
        scheme.begin(partial(_load, comm, self.model))
        self.is_local = scheme.is_local
        self.pacer.may_back_off = scheme.may_back_off
        self._mended_for: object = None
        self._missing: list[str] = []  # as of the last mending
        self._drainers: frozenset[int] = frozenset()  # then
        self._shelved: dict[str, Array] = {}  # the weights, while the script catches up
        self._waits_since: float | None = None
        self._opened: Saved | None = None  # to resume from, until its pieces have been read

    def _new_sums(self) -> GradientSum:
        return GradientSum({}, self._comm.shared_empty, False)

    # A step.

    def _take(self, share: Share, step: BaseStep[Any]) -> Iterator[Any]:
        comm, scheme = self._comm, self._scheme
        while (yield from self.heal()) and scheme.teams():
            try:
                if (reduced := (yield from self._try(share))) is not None:
                    break
            except MembershipChanged:
                yield from recover(comm)
            share.forget()
        else:  # The next boundary falls back, or waits for a replacement.
            step.loss = step.grad_norm = math.nan
            step.skipped, step.ends_epoch = True, False
            return
        yield from self._commit(share, step, reduced)
        del reduced
        if self._options.zero_stage == 3 and math.isnan(step.loss) and not step.skipped:
            log.warning(
                "the loss of step %d is NaN. At zero_stage=3, so is a parameter that is used "
                "outside the forward of its layer.",
                step.index,
            )
        try:
            yield from scheme.publish()
        except MembershipChanged:
            yield from recover(comm)
            yield from self.heal()

    def _try(self, share: Share) -> Generator[Any, None, Reduced | None]:
        scheme, teams = self._scheme, self._scheme.teams()
        share.sink = attempt = scheme.new_pass(share.loss_scale)
        shares = share.dealer.deal(share.span.positions, teams)
        self._expect(share, teams, scheme.team, attempt.narrow)
        yield from share.compute(shares.get(scheme.team, ()))
        yield from attempt.finish()
        totals = yield from attempt.reduce()
        tally = Tally(shares, (), ())
        for piece, row in share.rows.items() if scheme.speaks else ():
            tally.enter_piece(piece, row)
        tally.enter_flags(attempt.is_void, False, self.pacer.last_step_s, totals.sum_of_squares)
        yield from outcome(sum_named(self._comm._channel, tally.array, describe_end(share)))
        if tally.is_stale or self._mended_for != self._situation():
            return None
        return Reduced(shares, tally, totals.gradients, totals.touched, tally.sum_of_squares)

    def evaluate(self, evaluation: Evaluation, dealer: Dealer, batch: range) -> Waits[Any]:
        scheme = self._scheme
        while True:
            yield from self._require_whole("evaluate()")
            attempt, shares = scheme.new_pass(1.0), dealer.deal(batch, scheme.teams())
            evaluation.forget()
            evaluation.compute(shares.get(scheme.team, ()), attempt)
            try:
                yield from attempt.finish()
                if not scheme.speaks:
                    evaluation.forget()
                return (yield from evaluation.gather(len(batch)))
            except MembershipChanged:
                yield from recover(self._comm)

    def whole_state(self) -> Waits[Mapping[str, Any]]:
        while not self.is_local or self._missing:
            yield from self._require_whole("the whole model")
            try:
                return (yield from self._scheme.whole_state())
            except MembershipChanged:
                yield from recover(self._comm)
        return self._replica.named_state()

    # Keeping the state whole.

    def heal(self) -> Waits[bool]:
        """Lay the state out over the members as they now are. False on all if some is gone."""
        comm, scheme = self._comm, self._scheme
        while self._mended_for != (situation := self._situation()):
            try:
                self._drainers = yield from self._find_drainers()
                wants = scheme.lay_out(self._drainers)
                is_at_start = not (self.cursor.step or self.is_under_way)
                with alone_on_the_gpu():
                    store, drafts = scheme.stock(is_at_start)
                stocks = yield from moving.take_stock(comm, store, drafts, wants)
                if not (plan := transfers.plan(stocks)).missing:
                    yield from moving.carry_out(comm, plan, store, self._take_piece)
                    yield from scheme.settle(stocks)
                self._mended_for, self._missing = situation, plan.missing
            except MembershipChanged:
                yield from recover(comm)
        return not self._missing

    def prepare_to_sync(self, save: Callable[[], Waits[bool]]) -> Waits[bool]:
        may_drain = yield from self._release()
        while True:
            try:
                return (yield from save()) and may_drain
            except Incomplete:
                before = self._mended_for
                yield from recover(self._comm)
                if not (yield from self.heal()) or self._mended_for == before:
                    return False

    def _release(self) -> Waits[bool]:
        """Those that drain hand their pieces on first. Returns whether this rank has."""
        try:
            if (yield from self._find_drainers()) != self._drainers:
                self._mended_for = None
        except MembershipChanged:
            return False
        return (yield from self.heal()) and self._comm.rank in self._drainers

    def _find_drainers(self) -> Waits[frozenset[int]]:
        comm, drains = self._comm, self._comm._engine.standing.is_draining
        flags = np.array([drains and rank == comm.rank for rank in comm.members], np.int32)
        yield from outcome(sum_named(comm._channel, flags, "a trainer's look at who drains"))
        return frozenset(itertools.compress(comm.members, flags))

    def lacks_ranks(self) -> Waits[bool]:
        """If no team is complete, it waits a moment, after which all must sync again."""
        comm, engine, now = self._comm, self._comm._engine, this_thread.platform.now()
        if self._scheme.teams():
            self._waits_since = None
            return False
        if self._waits_since is None and comm.rank == comm.leader:
            log.warning("no replica of the model is complete; waiting for a replacement")
        self._waits_since = now if self._waits_since is None else self._waits_since
        is_coming = engine.expects_newcomer or bool(engine.waiting_doors)
        limit = comm._tree.errands.limit_s if is_coming else GRACE_S
        hopes = np.array([now - self._waits_since < limit], np.int32)
        try:
            yield from outcome(
                sum_named(comm._channel, hopes, "a trainer's wait for a replacement")
            )
        except MembershipChanged:
            return True
        if not hopes[0]:
            raise StateLost(
                f"ranks {comm.members} hold no whole replica of the model, and no replacement has "
                "come. Start the job again from a checkpoint, or allow more --restarts."
            )
        yield from outcome(comm._tree.perform("a pause", partial(asyncio.sleep, POLL_S)))
        return True

    def restore(
        self, keeper: Keeper | None, check: Check, held: Mapping[str, Any] | None
    ) -> Waits[Saved | None]:
        if held is not None:  # The layout depends on what is frozen.
            self._load_rest(held)
        while not (yield from self.heal()):
            gone, saved, step = self._missing[0], None, self.cursor.step
            if keeper is not None:
                reading = check, self._prepare_for, self._take_piece
                saved = yield from moving.read_checkpoint(
                    self._comm, keeper, self._opened, *reading
                )
            if saved is None:
                raise StateLost(
                    f"no living rank holds all of {gone}, and there is no checkpoint to fall back "
                    "to. Start the job again, with a checkpoint_dir."
                )
            if held is None:
                log.warning(
                    "no living rank holds all of %s, so training falls back from step %d to the "
                    "checkpoint of step %d",
                    *(gone, step, saved.state["cursor"][0]),
                )
            self._mended_for = None
            is_whole, self._opened = (yield from self.heal()), None
            if is_whole:
                return saved
        # First weights may differ from rank to rank, but a mesh's ranks are seeded alike.
        self.is_under_way |= self._options.zero_stage > 0
        return None

    def shards(self) -> OwnShards:
        primary = None if self._missing else self._scheme.primary()
        if primary is None or self._mended_for != self._situation():
            raise Incomplete
        return OwnShards(copy_to_host(primary), self._comm.members)

    def memory(self) -> dict[str, int]:
        return {kind: bytes_in(state) for kind, state in self._scheme.memory().items()}

    def export_model(self) -> dict[str, Any]:
        return self._scheme.export_common()

    def layout(self) -> dict[str, str]:
        return dict(self._scheme.export_common()["layout"])

    def load_model(self, state: Mapping[str, Any]) -> Waits[None]:
        self._load_rest(state)
        params = {} if self._options.zero_stage == 3 else self._replica.params
        with alone_on_the_gpu():
            for name, weights in self._shelved.items():
                sides.copy(params[name], weights)
            is_on_its_way = state["learner"]["settings"] is None
            self._shelved = {n: copy_beside(w, w) for n, w in params.items() if is_on_its_way}
        if (own := self._scheme.import_for(state["learner"])) is not None:
            yield from outcome(self.ask(Import(self.model, own)))

    def _load_rest(self, state: Mapping[str, Any]) -> None:
        if state["rest"] is not None:
            self._replica.load_rest(state["rest"])

    def complete(self, keeper: Keeper, saved: Saved, check: Check) -> Waits[Saved | None]:
        """Its pieces are read once all have joined."""
        yield from ()
        self._opened, self.is_under_way = saved, True
        learner = saved.state["learner"] | {"params": {}, "moments": {}}
        return Saved(saved.state | {"learner": learner}, [])

    def _prepare_for(self, state: Mapping[str, Any]) -> transfers.Holding:
        self._load_rest(state)
        self._scheme.forget()
        return self._scheme.lay_out(self._drainers)

    def _take_piece(self, key: str, fragments: list[Piece]) -> None:
        with alone_on_the_gpu():
            self._scheme.take(key, fragments)

    def _situation(self) -> object:
        """A replacement is another member, though it has the same rank."""
        return self._comm._engine.standing.members, self._scheme.shape()

    def _require_whole(self, what: str) -> Waits[None]:
        if not ((yield from self.heal()) and self._scheme.teams()):
            raise StateLost(
                f"{what} needs a part of the model that no living rank holds. If you catch this, "
                "the next step waits for a replacement, or falls back to a checkpoint."
            )


def _load(comm: Communicator, model: int, state: Mapping[str, Any]) -> None:
    comm._tree.ask("optimizer", Import(model, state)).wait()
