"""A way to spread a model's state over the ranks, as the stepper sees it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from actorcomm.arrays.dtypes import Array
from actorcomm.optim.learner import Learner
from actorcomm.training.script import Waits
from actorcomm.training.sharded.pieces import Piece, Store
from actorcomm.training.sharded.transfers import Holding, Stock
from actorcomm.training.sink import Sink
from actorcomm.training.touched import Touched


class Totals(NamedTuple):
    """What this rank is to apply, if the step commits."""

    gradients: Mapping[str, Array]
    sum_of_squares: float  # of those that no other rank counts
    touched: Touched


class Pass(Sink):
    """A loss makes it void, since ranks' gradients are mixed by then. All compute it again."""

    @abstractmethod
    def finish(self) -> Waits[None]:
        """Serve the others until they are done too. It may raise `MembershipChanged`."""

    @abstractmethod
    def reduce(self) -> Waits[Totals]:
        """After `finish`, in a step."""


class Scheme(ABC):
    """A *team* is the ranks that compute a micro-batch together. Its first rank stands for it."""

    learner: Learner
    speaks = True  # whether this rank's losses and results count, or repeat another's
    may_back_off = True  # whether a rank may cut its micro-batches as it likes
    is_local = True  # whether each rank has the whole model between two steps

    def begin(self, load: Callable[[Mapping[str, Any]], None]) -> None:
        """`load` has the optimizer actor give the learner a state, and waits for that."""
        self._load_learner = load

    @abstractmethod
    def teams(self) -> Sequence[int]:
        """Those that are complete."""

    @property
    @abstractmethod
    def team(self) -> int: ...

    @abstractmethod
    def new_pass(self, loss_scale: float) -> Pass: ...

    # Mending: after any change, all members lay out the state anew, and move it there.

    def shape(self) -> object:
        """All that the layout depends on, besides the members."""
        return None

    @abstractmethod
    def lay_out(self, leavers: Collection[int]) -> Holding:
        """Returns what this rank is to hold."""

    @abstractmethod
    def stock(self, is_at_start: bool) -> tuple[Store, Collection[str]]:
        """What it holds, and which of that are drafts. Those count only before the first step."""

    @abstractmethod
    def take(self, key: str, fragments: list[Piece]) -> None: ...

    @abstractmethod
    def forget(self) -> None:
        """All that it holds, before it takes a checkpoint's."""

    @abstractmethod
    def settle(self, stocks: Sequence[Stock]) -> Waits[None]:
        """Once every member has what it wants."""

    def publish(self) -> Waits[None]:
        """After an update."""
        yield from ()

    # The rest.

    def memory(self) -> Mapping[str, object]:
        """The arrays that this rank keeps between two steps, by kind."""
        state = self.learner.export()
        return {"parameters": state["params"], "optimizer": state["moments"]}

    @abstractmethod
    def primary(self) -> Store | None:
        """This rank's part in a checkpoint, or None on all ranks if no whole one can be made."""

    @abstractmethod
    def whole_state(self) -> Waits[Mapping[str, Any]]: ...

    @abstractmethod
    def export_common(self) -> dict[str, Any]:
        """`learner`, `rest` and `layout`, as far as they are the same on all ranks."""

    @abstractmethod
    def import_for(self, state: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """What the learner is to load, of a peer's or a checkpoint's `learner`."""
