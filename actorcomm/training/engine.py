"""The calls that every trainer has besides its loop, whether that is over steps or over rounds."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from actorcomm.errors import (
    InvalidArgument,
    MembershipChanged,
)
from actorcomm.optim.learner import copy_beside
from actorcomm.rank.communicator import Communicator
from actorcomm.telemetry.stats import Stats
from actorcomm.training.averages import swapping_in_averages
from actorcomm.training.boundary import Boundary
from actorcomm.training.checkpoints import export_model
from actorcomm.training.extra import check_extra
from actorcomm.training.logbook import check_scalars
from actorcomm.training.recovery import recover
from actorcomm.training.script import block_on
from actorcomm.training.state import TrainerState


def check_comm(comm: object) -> None:
    if not isinstance(comm, Communicator) or comm._channel.group.ranks:
        raise InvalidArgument(
            "comm must come from `with actorcomm.connect() as comm`, and not be a group"
        )


class Engine:
    def __init__(self, comm: Communicator, state: TrainerState) -> None:
        self._comm, self._state, self._boundary = comm, state, Boundary(comm, state)
        self._stepper, self._replica, self._options = state.stepper, state.replica, state.options
        self._has_stepped = self._is_averaged = False

    @property
    def extra(self) -> dict[Any, Any]:
        """Your own state, which replacements get and checkpoints hold."""
        return self._state.extra

    @extra.setter
    def extra(self, extra: dict[Any, Any]) -> None:
        self._state.extra = check_extra(extra)

    @property
    def optimizer(self) -> Any:
        """The one that was passed in. Change its settings between steps, alike on all ranks."""
        return self._replica.optimizer

    def model_state(self) -> dict[str, Any]:
        """A copy of the whole model, under its own names. All ranks call it."""
        state = self._whole_state()
        if not self._stepper.is_local:  # It has been gathered.
            return state
        return {name: copy_beside(value, value) for name, value in state.items()}

    def export(self, path: str | os.PathLike[str]) -> Path | None:
        """Write the model to `path`/model.safetensors, or to a file of that kind. All ranks call
        it. A script that is passing through what has been done before gets None."""
        self._take_state()
        if self._boundary.replay.repeats:
            return None
        return block_on(export_model(self._comm, path, self._whole_state()))

    def stats(self, *, reset: bool = False) -> Stats:
        """As `comm.stats()`, with this trainer's steps as its `training`."""
        return self._comm._tree.gauges.stats(self._stepper.stopwatch, reset)

    def gather_stats(self) -> Stats:
        """All ranks' `stats()` in one, whatever dies. All ranks call it, between two steps."""
        comm, stopwatch = self._comm, self._stepper.stopwatch
        self._take_state()
        while not self._boundary.replay.is_alone:
            try:
                gathering = comm._start("gather_stats", comm._tree.gauges.gathering, stopwatch)
                stats: Stats = gathering.wait()
                return stats
            except MembershipChanged:
                block_on(recover(comm))
        return self.stats()

    def log(self, scalars: Mapping[str, Any]) -> None:
        """Give the loggers numbers of your own, for the step that committed last. All ranks call
        it, between two steps. A script that is passing through what has been done logs nothing."""
        checked = check_scalars(scalars)
        self._take_state()
        if (logbook := self._stepper.logbook) is not None and not self._boundary.replay.is_behind:
            logbook.add(max(0, self._state.steps_seen - 1), checked)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Within it, the model has the weights that `AveragedAdam` has averaged. All that it had
        before, buffers too, is back afterwards."""
        self._take_state()
        if self._options.zero_stage:
            raise InvalidArgument(
                "under ZeRO the averages are sharded; to use them, open the checkpoint_dir with a "
                "trainer of zero_stage=0"
            )
        with swapping_in_averages(self._replica):
            was_averaged, self._is_averaged = self._is_averaged, True
            try:
                yield
            finally:
                self._is_averaged = was_averaged

    def _whole_state(self) -> dict[str, Any]:
        self._take_state()
        self._check_not_alone("gather the model")
        return dict(block_on(self._stepper.whole_state()))

    def _check_not_alone(self, what: str) -> None:
        if self._boundary.replay.is_alone and not self._stepper.is_local:
            why = self._boundary.catching_up
            raise InvalidArgument(f"a rank of a sharded model cannot {what} alone: {why}")

    def _check_committed(self) -> None:
        if self._stepper.failure:
            raise InvalidArgument(
                f"step {self._stepper.unfinished} ended in {self._stepper.failure}, and this rank "
                "cannot finish it. Let it exit: the others compute its share."
            )
        if (index := self._stepper.unfinished) is not None:
            unit = self._state.unit
            raise InvalidArgument(
                f"{unit} {index} has not committed. Run `for ... in {unit}` to its end before "
                "going on."
            )

    def _check_may_step(self) -> None:
        self._check_committed()
        if self._is_averaged:
            raise InvalidArgument("leave `with trainer.averaged()` before the next step")

    def _take_state(self) -> None:
        """For a call that may come before the first step."""
        self._check_committed()
        if not self._boundary.has_state:
            block_on(self._boundary.sync(None))
            block_on(self._boundary.catch_up(None))
