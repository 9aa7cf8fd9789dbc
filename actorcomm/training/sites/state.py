"""What a site hands to a replacement, and saves in a checkpoint."""

import copy
from collections import deque
from collections.abc import Mapping
from typing import Any

from actorcomm.optim.rules import Rule
from actorcomm.rank.communicator import Communicator
from actorcomm.training.options import Options
from actorcomm.training.replica import Replica
from actorcomm.training.script import Waits
from actorcomm.training.sites.common import CommonModel
from actorcomm.training.sites.plans import Plan
from actorcomm.training.sites.replies import Outcome
from actorcomm.training.state import OUTER_RULE, TrainerState
from actorcomm.training.stepping import Stepper


class SiteState(TrainerState):
    unit = "round"

    def __init__(
        self,
        comm: Communicator,
        replica: Replica,
        options: Options,
        extra: object,
        plan: Plan,
        outer: Rule,
    ) -> None:
        super().__init__(Stepper(comm, replica, options), replica, options, extra)
        self._plan, self._outer_name = plan, type(outer).__name__
        # Some optimizers, such as Adagrad, have state from the start.
        self._first_moments = copy.deepcopy(replica.learner.export()["moments"])
        self.common = CommonModel(comm, replica, self.stepper, options, outer)
        self.unseen: deque[Outcome] = deque()  # of rounds that have ended, but not for the user

    @property
    def steps_seen(self) -> int:
        return self.stepper.cursor.step - len(self.unseen)

    def settings(self) -> str:
        """Sites may differ in what is theirs alone, such as batch_size."""
        options = self.options
        saves = "" if options.checkpoint_dir is None else f", every {options.checkpoint_every}"
        rules = f"outer={self._outer_name}, codec={options.codec}"
        return f"{self._plan}, seed={options.seed}, {rules}{saves}"

    def conditions(self) -> dict[str, object]:
        plan, seed = repr(self._plan), self.options.seed
        return {"the plan": plan, "seed": seed, OUTER_RULE: self._outer_name}

    def begin(self) -> None:
        self.common.begin()

    def blank(self, learner: dict[str, Any]) -> dict[str, Any]:
        """A learner's export with its settings, but without what it remembers of gradients."""
        return learner | {"moments": self._first_moments}

    def export(self) -> dict[str, Any]:
        """It holds nothing that a late site's own thread is changing."""
        state = super().export()
        learner = state["learner"] | {"params": state["learner"]["params"] | self.common.weights}
        return state | {
            "learner": learner if self._plan.keeps_optimizer_state else self.blank(learner),
            "common": self.common.export(),
            "unseen": [tuple(each) for each in self.unseen],  # They are not in `extra` yet.
        }

    def load_model(self, state: Mapping[str, Any]) -> Waits[None]:
        yield from super().load_model(state)
        yield from self.common.load(state["common"])

    def load(self, state: Mapping[str, Any]) -> Waits[None]:
        yield from super().load(state)
        self.unseen.clear()
        self.unseen.extend(Outcome(*each) for each in state["unseen"])
