"""The options that both trainers take, checked."""

import dataclasses
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypedDict

from actorcomm.compression.codec import Codec, require_flag, require_share
from actorcomm.compression.parse import as_codec
from actorcomm.errors import InvalidArgument, require_choice, require_count, require_number
from actorcomm.optim.scaling import LossScale
from actorcomm.storage import as_folder
from actorcomm.training.logbook import Logger, check_loggers
from actorcomm.training.tuning import Tuning

LOSS_SCALES = {"fp32": None, "fp16": LossScale(), "bf16": LossScale(initial=256.0)}
REPRODUCIBLE_PIECES = 8  # of a step, if the user names no size

# Ranks on which any of these differs get a Mismatch.
_SHARED = (
    *("global_batch", "micro_batch", "shuffle", "seed", "clip_norm", "codec", "precision"),
    *("reproducible", "balance", "bucket_bytes", "loss_scale", "tune"),
    *("zero_stage", "replicas"),
)


class CommonOptions(TypedDict, total=False):
    """What a user may pass to any trainer, local and federated ones too."""

    shuffle: bool
    seed: int
    codec: Codec | str | None
    clip_norm: float | None
    checkpoint_dir: str | os.PathLike[str] | None
    checkpoint_every: int | None
    checkpoint_seconds: float | None
    checkpoint_keep: int | None
    log: Logger | Sequence[Logger] | None
    log_every: int


class TrainerOptions(CommonOptions, total=False):
    """What a user may pass to `Trainer` and `ArrayTrainer`."""

    micro_batch: int | None
    precision: str | None
    loss_scale: LossScale | None
    reproducible: bool
    balance: bool
    tune: Tuning | bool | None
    bucket_bytes: int
    zero_stage: int
    replicas: int
    offload: str | os.PathLike[str] | None
    pool_bytes: int | None
    release_above: float | None


@dataclass(kw_only=True)
class Options:
    """The same with their defaults, once checked. docs/training.md explains them."""

    global_batch: int
    micro_batch: int | None = None
    shuffle: bool = True
    seed: int = 0
    codec: Codec | None = None
    clip_norm: float | None = None
    precision: str = "fp32"
    loss_scale: LossScale | None = None
    reproducible: bool = False
    balance: bool = False
    tune: Tuning | None = None
    bucket_bytes: int = 25 << 20
    zero_stage: int = 0
    replicas: int = 2
    offload: str | Path | None = None
    pool_bytes: int | None = None
    release_above: float | None = 0.9
    checkpoint_dir: str | os.PathLike[str] | None = None
    checkpoint_every: int | None = 1000
    checkpoint_seconds: float | None = 300.0
    checkpoint_keep: int | None = 3
    log: tuple[Logger, ...] | None = None
    log_every: int = 1

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise InvalidArgument(
                f"a trainer has no option {unknown[0]!r}; it has global_batch (a step's samples "
                f"over all ranks), {', '.join(known[1:])}, and those in its signature"
            )
        if "checkpoint_dir" not in given and any(name.startswith("checkpoint_") for name in given):
            raise InvalidArgument("the checkpoint_ options need a checkpoint_dir to save to")
        return cls(**given)

    def __post_init__(self) -> None:
        self.global_batch = require_count("global_batch", self.global_batch, 1)
        self.shuffle, self.seed = bool(self.shuffle), require_count("seed", self.seed, 0)
        self.bucket_bytes = require_count("bucket_bytes", self.bucket_bytes, 1)
        require_flag("reproducible", self.reproducible)
        require_flag("balance", self.balance)
        for name in ("micro_batch", "checkpoint_every", "checkpoint_keep"):
            self._check(name, lambda name, value: require_count(name, value, 1))
        for name in ("clip_norm", "checkpoint_seconds"):
            self._check(name, lambda name, value: require_number(name, value, 0, above=True))
        self._check("pool_bytes", lambda name, value: require_count(name, value, 0))
        self._check("release_above", require_share)
        self._check("checkpoint_dir", as_folder)
        self.replicas = require_count("replicas", self.replicas, 1)
        if (stage := require_count("zero_stage", self.zero_stage, 0)) > 3:
            raise InvalidArgument(f"zero_stage must be 0, 1, 2 or 3; got {stage}")
        self._check("offload", lambda name, to: "cpu" if to == "cpu" else as_folder(name, to))
        self._check("codec", lambda _, value: as_codec(value))
        self._check("loss_scale", _check_loss_scale)
        self._check("tune", _check_tuning)
        self._check("log", check_loggers)
        self.log_every = require_count("log_every", self.log_every, 1)
        self.precision = self.precision or "fp32"
        require_choice("precision", self.precision, LOSS_SCALES)
        self.loss_scale = self.loss_scale or LOSS_SCALES[self.precision]
        self._check_together()

    def describe(self) -> str:
        """Those that all ranks must share, where they are not the default."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        shown = [
            name for name in _SHARED if getattr(self, name) != defaults[name] or name == "seed"
        ]
        saves = [f"checkpoint_every={self.checkpoint_every}"] * (self.checkpoint_dir is not None)
        return ", ".join([*(f"{name}={getattr(self, name)}" for name in shown), *saves])

    def check_sharded(self, how: str, codecs: Collection[str] = ()) -> None:
        """Refuse what needs every rank to have the whole gradient."""
        if self.reproducible or self.tune is not None:
            option = "reproducible" if self.reproducible else "tune"
            raise InvalidArgument(f"{how} cannot go with {option}; leave one of them out")
        if self.codec is not None and str(self.codec) not in codecs:
            remedy = f"use {' or '.join(codecs)}" if codecs else "leave it out"
            raise InvalidArgument(
                f"{how} cannot go with the codec {self.codec}, whose residuals and warm starts "
                f"are of whole gradients and cannot be sharded; {remedy}"
            )

    def _check(self, name: str, check: Callable[[str, Any], object]) -> None:
        if (value := getattr(self, name)) is not None:
            setattr(self, name, check(name, value))

    def _check_together(self) -> None:
        if self.zero_stage:
            self.check_sharded(f"zero_stage={self.zero_stage}", ("fp16", "bf16"))
        elif self.offload is not None:
            raise InvalidArgument("offload moves a rank's shards, so it needs a zero_stage from 1")
        if self.balance and self.zero_stage > 1:
            raise InvalidArgument(
                "from zero_stage=2 the ranks wait for each other in every micro-batch, so their "
                "speeds cannot be told apart; leave balance out, or use zero_stage=1"
            )
        tunes_codec = self.tune is not None and bool(self.tune.codecs)
        if self.codec is not None and tunes_codec:
            raise InvalidArgument("give either codec or Tuning(codecs=...), which chooses one")
        if self.reproducible:
            if self.codec is not None or tunes_codec:
                raise InvalidArgument(
                    "reproducible=True cannot go with a codec: each rank compresses its own sum, "
                    "so the result depends on who computed what. Leave one of them out."
                )
            piece = max(2, -(-self.global_batch // REPRODUCIBLE_PIECES))
            self.micro_batch = self.micro_batch or piece


def _check_loss_scale(name: str, value: object) -> LossScale:
    if not isinstance(value, LossScale):
        raise InvalidArgument(f"{name} must be an actorcomm.LossScale; got {value!r}")
    return value


def _check_tuning(name: str, value: object) -> Tuning | None:
    if isinstance(value, bool):
        return Tuning() if value else None
    if not isinstance(value, Tuning):
        raise InvalidArgument(f"{name} must be True or an actorcomm.Tuning; got {value!r}")
    return value
