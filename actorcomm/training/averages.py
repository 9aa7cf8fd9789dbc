"""Lends a model the weights that its optimizer has averaged."""

import contextlib
from collections.abc import Iterator

from actorcomm.arrays import sides
from actorcomm.arrays.layout import as_array
from actorcomm.errors import InvalidArgument
from actorcomm.optim import AveragedAdam
from actorcomm.optim.learner import RuleLearner, copy_beside
from actorcomm.training.replica import Replica
from actorcomm.training.streams import alone_on_the_gpu


@contextlib.contextmanager
def swapping_in_averages(replica: Replica) -> Iterator[None]:
    """Between two steps, while the optimizer actor is idle."""
    learner, params = replica.learner, replica.params
    if not isinstance(learner, RuleLearner) or not isinstance(learner.rule, AveragedAdam):
        raise InvalidArgument(
            "only actorcomm.optim.AveragedAdam keeps averaged weights; "
            f"this trainer has {type(replica.optimizer).__name__}"
        )
    averages = {name: kept["average"] for name, kept in learner.moments.items()}
    buffers = replica.buffers.names

    def arrays() -> list[tuple[str, object]]:
        state = replica.named_state()
        return [*((name, params[name]) for name in averages), *((n, state[n]) for n in buffers)]

    with alone_on_the_gpu():
        views = {name: as_array(each, name) for name, each in arrays()}
        before = {name: copy_beside(view, view) for name, view in views.items()}
        for name, average in averages.items():
            sides.copy(views[name], average)
    try:
        yield
    finally:
        with alone_on_the_gpu():
            for name, each in arrays():
                sides.copy(as_array(each, name), before[name])
