"""A user's program for `mypy --strict`. It is never run, and each ignored error must occur."""

from dataclasses import dataclass
from typing import Any, assert_type

import numpy as np
import numpy.typing as npt

import actorcomm as ac
from actorcomm.testing import Kill, simulate
from actorcomm.torch import Trainer

Array = npt.NDArray[np.float64]


async def collectives(x: Array) -> None:
    async with ac.connect(on_failure="shrink") as comm:
        assert_type(comm, ac.Communicator)
        await comm.sync()
        pending: ac.Operation[Array] = comm.all_reduce(x, "mean", codec=ac.compression.TopK(k=9))
        assert_type(await pending, Array)
        assert_type(pending.contributors, tuple[int, ...])
        assert_type(comm.recv().source, int | None)
        state: dict[str, Any] = {"step": 0, "weights": x}
        while (state := await comm.sync(state))["step"] < 10:
            try:
                gradient = await comm.all_reduce(2 * state["weights"], "mean")
            except ac.MembershipChanged as error:
                assert_type(error.lost, tuple[int, ...])
                continue
            state = {"step": state["step"] + 1, "weights": state["weights"] - 0.1 * gradient}
        with comm.group([0, 1]) as pair:
            assert_type(pair.barrier().wait(), None)
    ac.connect(on_failure="ignore")  # type: ignore[arg-type]


def train_arrays(comm: ac.Communicator, params: dict[str, Array]) -> float:
    rule, log = ac.optim.AdamW(lr=1e-3), ac.TensorBoard("runs")
    trainer = ac.ArrayTrainer(comm, params, rule, global_batch=256, codec="fp16", log=[log])
    for step in trainer.steps(1000, epochs=3):
        for indices in step:
            step.add(params, len(indices))
    ac.ArrayTrainer(comm, params, rule, global_batch=256, microbatch=8)  # type: ignore[call-arg]
    ac.LocalSGD(comm, params, rule, batch_size=8, local_steps=4, seed="1")  # type: ignore[arg-type]
    return step.loss


async def train_module(comm: ac.Communicator, model: Any, optimizer: Any, dataset: Any) -> None:
    trainer = Trainer(comm, model, optimizer, global_batch=256, checkpoint_dir="saved", tune=True)
    async for step in trainer.steps(dataset, epochs=3):
        async for x, y in step:
            step.backward((model(x) - y).square().mean())
        assert_type((step.index, step.loss, step.ends_epoch), tuple[int, float, bool])


@ac.message
@dataclass
class Add:
    amount: int


class Anything(ac.Actor):
    async def handle(self, message: object) -> None:
        self.lookup("counter", Counter).cast(Add(1))


class Counter(ac.Actor[Add]):
    async def handle(self, message: Add) -> int:
        return message.amount

    async def on_stop(self, reason: ac.Reason) -> None: ...


async def actors() -> int:
    children = [ac.Child("counter", Counter, restart="permanent", shutdown=5.0)]
    async with ac.Supervisor(children, strategy="one_for_one", max_restarts=3) as supervisor:
        counter: ac.Ref = supervisor["counter"]
        await counter.call(Add(1), timeout=5.0)
    async with ac.attach("lab-1:29500") as node:
        node["counter"].cast(Add("one"))  # type: ignore[arg-type]
    return 0


def launch() -> None:
    assert_type(ac.run(actors()), int)
    ac.spawn(train_arrays, 4, transport="tcp")
    ac.ray.run(train_arrays, 4, op_timeout=60)
    simulate(train_arrays, 4, faults=[Kill(1)], on_falure="shrink")  # type: ignore[call-arg]
