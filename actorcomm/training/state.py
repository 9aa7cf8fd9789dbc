"""What a trainer hands to a replacement, and saves in a checkpoint."""

import hashlib
from collections.abc import Mapping
from typing import Any

from actorcomm.errors import CheckpointError
from actorcomm.optim.scaling import Scale
from actorcomm.training import extra as extras
from actorcomm.training.options import Options
from actorcomm.training.replica import Replica
from actorcomm.training.script import Waits
from actorcomm.training.sources import Cursor
from actorcomm.training.stepping import Stepper

MAX_NAMED_DIFFERENCES = 3
OUTER_RULE = "the outer rule"  # a condition that only trainers with rounds have


class TrainerState:
    """Later releases must go on reading its export, keys in `layout` and `conditions` included."""

    unit = "step"  # what the trainer counts

    def __init__(self, stepper: Stepper, replica: Replica, options: Options, extra: object) -> None:
        self.stepper, self.replica, self.options = stepper, replica, options
        self.extra = extras.check_extra(extra)

    @property
    def steps_seen(self) -> int:
        """Those that have committed, as the user's loop knows it."""
        return self.stepper.cursor.step

    def describe(self) -> str:
        """Ranks that differ in anything here get a Mismatch."""
        digest = hashlib.sha256(repr(self.stepper.layout()).encode()).hexdigest()[:8]
        optimizer = type(self.replica.optimizer).__name__
        return f"{self.settings()}, optimizer={optimizer}, params=#{digest}"

    def settings(self) -> str:
        return self.options.describe()

    def conditions(self) -> dict[str, object]:
        """What must stay the same for training to go on as it would have."""
        options = self.options
        exact = {"micro_batch": options.micro_batch} | self.replica.environment()
        order = {name: getattr(options, name) for name in ("global_batch", "shuffle", "seed")}
        return order | (exact if options.reproducible else {})

    def begin(self) -> None:
        """Just before the first sync, when the script has made its model."""

    def export(self) -> dict[str, Any]:
        stepper = self.stepper
        return stepper.export_model() | {
            "cursor": tuple(stepper.cursor),
            "scale": None if self.options.loss_scale is None else tuple(stepper.scale),
            "codec": stepper.feedback.last_codec,
            "extra": extras.export(self.extra),
            "conditions": self.conditions(),
        }

    def check(self, saved: Mapping[str, Any]) -> None:
        """Refuse a checkpoint of another kind of trainer, or of another model."""
        own, its = self.conditions().get(OUTER_RULE), saved["conditions"].get(OUTER_RULE)
        if own != its:
            why = f"a trainer that {_describe_kind(its)}, and this one {_describe_kind(own)}"
        elif differences := compare(self.stepper.layout(), saved["layout"], "there"):
            why = f"another model: {differences}"
        else:
            return
        raise CheckpointError(
            f"the checkpoint in {self.options.checkpoint_dir} is of {why}. "
            "To start afresh, give another checkpoint_dir."
        )

    def load_model(self, state: Mapping[str, Any]) -> Waits[None]:
        return self.stepper.load_model(state)

    def load(self, state: Mapping[str, Any]) -> Waits[None]:
        stepper = self.stepper
        yield from self.load_model(state)
        stepper.cursor, stepper.feedback.last_codec = Cursor(*state["cursor"]), state["codec"]
        if self.options.loss_scale is not None and state["scale"] is not None:
            stepper.scale = Scale(*state["scale"])
        extras.refill(self.extra, state["extra"])


def compare(own: Mapping[str, object], other: Mapping[str, object], where: str) -> str:
    differences = [
        f"{name} is {own.get(name, 'absent')} here and {other.get(name, 'absent')} {where}"
        for name in {**own, **other}
        if own.get(name) != other.get(name)
    ]
    more = ", and more" * (len(differences) > MAX_NAMED_DIFFERENCES)
    return "; ".join(differences[:MAX_NAMED_DIFFERENCES]) + more


def _describe_kind(outer_rule: object) -> str:
    return "takes steps" if outer_rule is None else f"takes rounds with the outer rule {outer_rule}"
