"""The loop over the steps, and evaluation, for a model of either kind."""

import contextlib
import logging
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from actorcomm.errors import InvalidArgument, require_count
from actorcomm.rank.communicator import Communicator
from actorcomm.training.engine import Engine
from actorcomm.training.evaluation import Evaluation
from actorcomm.training.options import Options
from actorcomm.training.replay import End
from actorcomm.training.replica import Replica
from actorcomm.training.script import Script, block_on
from actorcomm.training.sharded.scheme import Scheme
from actorcomm.training.sharded.stepper import ShardedStepper
from actorcomm.training.sources import Cursor, Sampling, Source
from actorcomm.training.state import TrainerState
from actorcomm.training.step import BaseStep
from actorcomm.training.stepping import Stepper

log = logging.getLogger("actorcomm")


class BaseTrainer(Engine):
    def __init__(
        self,
        comm: Communicator,
        replica: Replica,
        options: Options,
        extra: dict[Any, Any] | None,
        scheme: Scheme | None,
    ) -> None:
        made = comm, replica, options
        stepper = Stepper(*made) if scheme is None else ShardedStepper(*made, scheme)
        super().__init__(comm, TrainerState(stepper, replica, options, extra))

    def _sampling(self, drop_last: bool) -> Sampling:
        options = self._options
        return Sampling(options.global_batch, options.shuffle, options.seed, bool(drop_last))

    def _script(
        self, kind: type[BaseStep[Any]], source: Source, epochs: int | None, max_steps: int | None
    ) -> Script[Any]:
        if epochs is None and max_steps is None:
            epochs = 1
        end = End(
            math.inf if epochs is None else require_count("epochs", epochs, 0),
            math.inf if max_steps is None else require_count("max_steps", max_steps, 0),
        )
        cursor = self._stepper.cursor
        if self._has_stepped and end.is_reached(cursor):
            warnings.warn(
                f"there are no steps left after {cursor.step} steps and {cursor.epoch} epochs: "
                "epochs and max_steps count from the start of training",
                stacklevel=3,
            )
        return Script(self._steps(kind, source, end), self._check_may_step)

    def _steps(self, kind: type[BaseStep[Any]], source: Source, end: End) -> Iterator[Any]:
        stepper, boundary = self._stepper, self._boundary
        stepper.stopwatch.stop()
        with contextlib.closing(source):
            while True:
                yield from boundary.cross(end)
                if boundary.replay.is_behind or end.is_reached(cursor := stepper.cursor):
                    boundary.finish(end)
                    return
                if (span := source.span(cursor)) is None and not cursor.position:
                    raise InvalidArgument(f"epoch {cursor.epoch} has too few samples for a step")
                boundary.is_synced = False
                if span is None:  # The data has shrunk. If this is the end, a checkpoint is due.
                    stepper.cursor = Cursor(cursor.step, cursor.epoch + 1)
                else:
                    self._has_stepped = True
                    yield stepper.begin(kind, source, span)

    def _evaluate(
        self, open_source: Callable[[int], Source], measure: Callable[[Any], Any], batch: int | None
    ) -> Any:
        """`open_source` takes the size of a batch."""
        comm, options, replay = self._comm, self._options, self._boundary.replay
        size = None if batch is None else require_count("batch_size", batch, 1)
        self._take_state()
        if replay.repeats and (result := replay.recall()) is not None:
            return result
        if replay.is_alone:
            self._check_not_alone("evaluate")
            log.warning("rank %d evaluates alone, since the others kept no result", comm.rank)
        dealer = self._stepper.pacer.last_dealer
        size = size or options.micro_batch or self._stepper.pacer.even_share
        self._stepper.stopwatch.enter("evaluation")
        with contextlib.closing(open_source(size)) as source, self._replica.evaluating():
            how = replace(dealer, micro_batch=size), measure, options.reproducible
            result = block_on(
                Evaluation(comm, self._replica, source, *how).run(
                    None if replay.is_alone else self._stepper.evaluate
                )
            )
        self._stepper.stopwatch.enter("other")
        if self._boundary.is_synced and not replay.is_behind:
            replay.keep(result)
        return result
