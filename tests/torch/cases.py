"""Models, optimizers and options, each trained by the Trainer and by torch alone."""

import dataclasses
from collections.abc import Callable
from functools import partial

import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import actorcomm as ac
from actorcomm.torch import Trainer

# With 3 ranks, an epoch's last step has 2 samples, and so a rank with none.
N_SAMPLES, BATCH, WORDS = 50, 12, 7
_dice = torch.Generator().manual_seed(0)
X = torch.randint(0, WORDS, (N_SAMPLES, 4), generator=_dice)
Y = torch.randint(0, WORDS, (N_SAMPLES, 4), generator=_dice)
IS_TOKEN = torch.rand(N_SAMPLES, 4, generator=_dice) < 0.6
IS_TOKEN[:4] = False  # a whole micro-batch without any
DATA = TensorDataset(X, Y, IS_TOKEN, torch.arange(N_SAMPLES))


class Net(nn.Module):
    """It has a tied, a frozen, an unused, a rarely used and a strided parameter."""

    def __init__(self, sparse=False, reenters=False, is_complex=False):
        super().__init__()
        self.words = nn.Embedding(WORDS, 6, sparse=sparse)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(2))
        self.out = nn.Linear(6, WORDS)
        if not sparse:
            self.out.weight = self.words.weight
        self.blocks[0][0].bias.requires_grad_(False)
        self.unused, self.rare = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(6))
        self.strided = nn.Parameter(torch.randn(6, 6).T / 3)
        self.double()
        self.turn = nn.Parameter(torch.randn(6, dtype=torch.complex128)) if is_complex else None
        self.reenters = reenters

    def forward(self, x, numbers):
        h = self.words(x) @ self.strided
        for block in [*self.blocks, self.blocks[1]]:
            h = h + (checkpoint(block, h, use_reentrant=True) if self.reenters else block(h))
        if (is_rare := numbers % 29 == 5).any():
            h = h + is_rare[:, None, None] * self.rare
        return self.out(h if self.turn is None else (h * self.turn + 1).abs())


SGD = partial(optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01)
ADAM = partial(optim.AdamW, lr=0.02)


def in_groups(params):
    params = [*params]
    return SGD([{"params": params[:3], "lr": 0.01}, {"params": params[4:], "momentum": 0.5}])


@dataclasses.dataclass
class Case:
    optimizer: Callable = SGD
    options: dict = dataclasses.field(default_factory=dict)
    model: Callable = Net
    scheduler: Callable | None = None
    ours: Callable | None = None  # the rule that stands for the optimizer
    by_tokens: bool = False
    rtol: float = 1e-9

    def build(self, seed, device="cpu"):
        torch.manual_seed(seed)
        model = self.model().to(device)
        optimizer = self.optimizer(model.parameters())
        return model, optimizer, self.scheduler and self.scheduler(optimizer)

    def loss(self, model, x, y, is_token, numbers):
        losses = nn.functional.cross_entropy(model(x, numbers).mT, y, reduction="none")
        return (
            (losses[is_token].mean(), is_token.sum()) if self.by_tokens else (losses.mean(), None)
        )

    def trainer(self, comm):
        """Only the first founder starts from the right weights."""
        model, optimizer, scheduler = self.build(comm.rank + 9 * comm.joined_late, comm.device)
        if self.ours is not None:
            optimizer, scheduler = self.ours(), scheduler and (lambda n: 0.05 * 0.9**n)
        options = {"global_batch": BATCH, "shuffle": False, "scheduler": scheduler}
        return model, Trainer(comm, model, optimizer, **options, **self.options)

    def alone(self, steps):
        """The state after so many steps, and each one's loss and gradient norm."""
        model, optimizer, scheduler = self.build(seed=0)
        params = [each for group in optimizer.param_groups for each in group["params"]]
        batches, history = torch.arange(N_SAMPLES).split(BATCH), []
        for index in range(steps):
            loss, _ = self.loss(model, *DATA[batches[index % len(batches)]])
            optimizer.zero_grad()
            loss.backward()
            gradients = [each.grad.to_dense() for each in params if each.grad is not None]
            history.append((loss.item(), nn.utils.get_total_norm(gradients).item()))
            if "clip_norm" in self.options:
                nn.utils.clip_grad_norm_(params, self.options["clip_norm"])
            optimizer.step()
            if scheduler is not None:
                scheduler.step()
        return model.state_dict(), history

    def check(self, outcomes):
        """Each is a rank's state and history."""
        state, history = outcomes[0]
        expected, their_history = self.alone(len(history))
        close = partial(torch.testing.assert_close, rtol=self.rtol, atol=self.rtol / 10)
        close(state, dict(expected))
        close(*(torch.tensor(each, dtype=float) for each in (history, their_history)))
        for other, other_history in outcomes:
            torch.testing.assert_close(other, state, rtol=0, atol=0)
            assert other_history == history


_TUNING = ac.Tuning(
    micro_batch=(1, 3),
    every=2,
    bucket_bytes=(64, 999),
    codecs=("topk:fraction=1", None),
    trial_steps=1,
)
_STEPWISE = partial(lr_scheduler.MultiStepLR, milestones=[3, 3, 9])
_SHARDED = {"bucket_bytes": 300, "clip_norm": 0.5, "loss_scale": ac.LossScale(interval=3)}
_OPTIONS = {
    "plain": {},
    "accumulation": {"micro_batch": 5},
    "buckets": {"bucket_bytes": 300},
    "clipping": {"clip_norm": 0.5, "bucket_bytes": 300},
    "a lossless codec": {"codec": "topk:fraction=1", "bucket_bytes": 600},
    "a loss scale": {"loss_scale": ac.LossScale(interval=3), "clip_norm": 0.5},
    "balance": {"balance": True},
    "recompute": {"recompute": True, "bucket_bytes": 300},
    "tuning": {"tune": _TUNING},
    "no pool": {"pool_bytes": 0, "release_above": 0.001},
}
CASES = {
    f"{rule}, {name}": Case(optimizer, options, by_tokens=by_tokens)
    for rule, optimizer, by_tokens in [("SGD", SGD, False), ("Adam by tokens", ADAM, True)]
    for name, options in _OPTIONS.items()
} | {
    "SGD by tokens": Case(SGD, {"micro_batch": 2}, by_tokens=True),
    "SGD by tokens, a codec": Case(SGD, {"codec": "topk:fraction=1"}, by_tokens=True),
    "SGD, reproducible": Case(SGD, {"reproducible": True, "bucket_bytes": 300}, by_tokens=True),
    # Adam magnifies the rounding of a gradient that is nearly 0.
    "Adam, reproducible": Case(ADAM, {"reproducible": True}, rtol=1e-7),
    "ZeRO 1": Case(SGD, {"zero_stage": 1, "bucket_bytes": 300, "micro_batch": 2, "balance": True}),
    "ZeRO 1, groups": Case(in_groups, {"zero_stage": 1}, scheduler=_STEPWISE),
    "ZeRO 2": Case(ADAM, _SHARDED | {"zero_stage": 2, "micro_batch": 5}, by_tokens=True),
    "ZeRO 2, reentrant": Case(
        SGD, {"zero_stage": 2, "bucket_bytes": 1}, partial(Net, reenters=True)
    ),
    "ZeRO 3": Case(SGD, _SHARDED | {"zero_stage": 3, "micro_batch": 5}, by_tokens=True),
    "ZeRO 3, ours": Case(
        ADAM, {"zero_stage": 3, "recompute": True}, ours=partial(ac.optim.AdamW, 0.02)
    ),
    "groups": Case(in_groups, scheduler=_STEPWISE),
    "one cycle": Case(
        ADAM, scheduler=partial(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=9999)
    ),
    "Adafactor": Case(optim.Adafactor),
    "fused": Case(partial(ADAM, fused=True)),
    "sparse": Case(partial(optim.SGD, lr=0.1), model=partial(Net, sparse=True)),
    "SparseAdam": Case(
        lambda all_: optim.SparseAdam([[*all_][3]]), model=partial(Net, sparse=True)
    ),
    "complex": Case(ADAM, model=partial(Net, is_complex=True)),
    "reentrant": Case(SGD, {"bucket_bytes": 1}, partial(Net, reenters=True)),
    "our SGD": Case(
        partial(SGD, nesterov=True),
        scheduler=partial(lr_scheduler.ExponentialLR, gamma=0.9),
        ours=partial(ac.optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.01),
    ),
    "our Adam": Case(partial(optim.Adam, lr=0.02), ours=partial(ac.optim.Adam, 0.02)),
    "our AdamW": Case(
        ADAM, model=partial(Net, is_complex=True), ours=partial(ac.optim.AdamW, 0.02)
    ),
}
