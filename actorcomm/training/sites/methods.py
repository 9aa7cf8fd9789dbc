"""The two methods, whatever the kind of model."""

from typing import Any, Unpack

from actorcomm.optim.rules import Rule
from actorcomm.rank.communicator import Communicator
from actorcomm.training.options import CommonOptions
from actorcomm.training.sites.engine import Sites
from actorcomm.training.sites.plans import LocalEpochs, LocalSteps


class SiteOptions(CommonOptions, total=False):
    time_layers: bool  # of a torch module only


class BaseLocalSGD(Sites):
    def __init__(
        self,
        comm: Communicator,
        model: Any,
        optimizer: Any,
        *,
        batch_size: int,
        local_steps: int,
        outer_optimizer: Rule | None = None,
        scheduler: Any = None,
        extra: dict[Any, Any] | None = None,
        **options: Unpack[SiteOptions],
    ) -> None:
        """In each round every site takes `local_steps` steps, and then the models are averaged.

        With an `outer_optimizer` their mean change is its gradient instead, as in DiLoCo. Each
        site keeps its own optimizer's state, and a replacement starts with a peer's. The other
        options are shuffle, seed, codec, clip_norm, checkpoint_dir, checkpoint_every,
        checkpoint_seconds, checkpoint_keep, log and log_every, and for torch time_layers.
        """
        plan = LocalSteps(local_steps)
        super().__init__(
            comm, model, optimizer, scheduler, plan, batch_size, outer_optimizer, extra, options
        )


class BaseFederatedAveraging(Sites):
    def __init__(
        self,
        comm: Communicator,
        model: Any,
        optimizer: Any,
        *,
        batch_size: int,
        local_epochs: int = 1,
        fraction: float = 1.0,
        deadline: float | None = None,
        outer_optimizer: Rule | None = None,
        extra: dict[Any, Any] | None = None,
        **options: Unpack[SiteOptions],
    ) -> None:
        """In each round a seeded `fraction` of the sites train for `local_epochs`, and the models
        of those that reply within `deadline` seconds are averaged by their numbers of samples.

        A site's optimizer starts each round afresh. The other options are as for `LocalSGD`.
        """
        plan = LocalEpochs(local_epochs, fraction, deadline)
        super().__init__(
            comm, model, optimizer, None, plan, batch_size, outer_optimizer, extra, options
        )
