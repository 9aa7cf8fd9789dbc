"""What is built on torch.distributed ends at the same weights on our backend as on Gloo."""

import os
import warnings

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from actorcomm.torch.distributed import CodecState, codec_hook
from tests.torch.distributed.forks import OURS, fork_ranks, world

STEPS = 4


def make_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 640), nn.Tanh(), nn.Linear(640, 501), nn.Linear(501, 4))


def loss_at(model, step, rank=None):
    rank = dist.get_rank() if rank is None else rank
    generator = torch.Generator().manual_seed(100 * step + rank)
    x, y = torch.randn(8, 16, generator=generator), torch.randn(8, 4, generator=generator)
    return nn.functional.mse_loss(model(x), y)


def train(model, optimizer=None, steps=range(STEPS)):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for step in steps:
        optimizer.zero_grad()
        loss_at(model, step).backward()
        optimizer.step()
    return weights_of(model)


def weights_of(model):
    whole = (
        each.full_tensor() if hasattr(each, "to_local") else each for each in model.parameters()
    )
    return torch.cat([each.detach().flatten() for each in whole])


def with_ddp():
    model = make_model(seed=dist.get_rank())  # DDP gives all the first rank's.
    model.insert(1, nn.BatchNorm1d(640))
    model[0].unused = nn.Parameter(torch.ones(3))
    return train(DistributedDataParallel(model, bucket_cap_mb=0.01, find_unused_parameters=True))


def with_uneven_inputs():
    model = DistributedDataParallel(make_model(), gradient_as_bucket_view=True)
    with model.join():
        train(model, steps=range(2 + dist.get_rank()))
    return weights_of(model)


def with_sparse_gradients(codec=None):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Embedding(9, 4, sparse=True))
    if codec:
        model.register_comm_hook(CodecState(codec), codec_hook)
    model(torch.tensor([3, 3, dist.get_rank()])).square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return weights_of(model)


def with_torchs_powersgd():
    """Its callbacks start further calls, and wait for them."""
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as hooks

    model = DistributedDataParallel(make_model(), bucket_cap_mb=100)
    model.register_comm_hook(hooks.PowerSGDState(None, 2, 2), hooks.powerSGD_hook)
    return train(model)


def with_zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(make_model())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01, momentum=0.9)
    train(model, optimizer)
    optimizer.consolidate_state_dict(0)
    assert dist.get_rank() or len(optimizer.state_dict()["state"]) == 6
    return weights_of(model)


def sharded(seed=0):
    from torch.distributed.fsdp import fully_shard

    model, mesh = make_model(seed), dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in (model[0], model[2], model):
        fully_shard(layer, mesh=mesh)
    return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def with_fsdp2():
    return train(*sharded())


def with_checkpoints():
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model, optimizer = sharded()
    savers = (
        checkpoint.save,
        lambda *state, **where: checkpoint.async_save(*state, **where).result(),
    )
    for step, save in enumerate(savers):
        folder = f"checkpoint-{dist.get_backend()}-{step}"
        train(model, optimizer, [step])
        save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder)
        model, optimizer = sharded(seed=1 + step)
        weights, moments = get_state_dict(model, optimizer)
        checkpoint.load({0: weights, 1: moments}, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    return train(model, optimizer, range(2, STEPS))


def with_hugging_face():
    import accelerate
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model, backend = transformers.GPT2LMHeadModel(config), dist.get_backend()
    first = weights_of(model)
    samples = [{"input_ids": row, "labels": row} for row in torch.randint(32, (24, 8))]
    settings = transformers.TrainingArguments(
        f"trainer-{backend}",
        per_device_train_batch_size=2,
        max_steps=STEPS,
        optim="sgd",
        learning_rate=0.1,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, settings, train_dataset=samples)
    trainer.train()
    assert isinstance(trainer.model_wrapped, DistributedDataParallel)
    assert trainer.model_wrapped.process_group.name() == backend
    assert len(trainer.predict(samples[:7]).predictions) == 7
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    return weights_of(model) - first


def hooked(codec, **options):
    model = DistributedDataParallel(make_model(), **options)
    model.register_comm_hook(state := CodecState(codec), codec_hook)
    return model, state


def check_hooks(size):
    exact = train(DistributedDataParallel(make_model()))
    moved = (exact - weights_of(make_model())).norm()
    for codec, ratio, error in ("fp16", 1.9, 1e-3), ("quantize", 3.8, 0.02), ("powersgd", 50, 0.9):
        model, state = hooked(codec, gradient_as_bucket_view=True)
        assert 0 < (train(model) - exact).norm() < error * moved, codec
        assert state.stats().ratio >= ratio, state.stats()

    # What has arrived and what is owed add up to all the gradients, though the buckets change.
    (model, state), alone = hooked("topk:fraction=0.1", bucket_cap_mb=0.01), make_model()
    for step in range(STEPS):
        loss_at(model, step).backward()
        for rank in range(size):
            (loss_at(alone, step, rank) / size).backward()
        for ours, own in zip(model.parameters(), alone.parameters(), strict=True):
            own.grad -= ours.grad
            ours.grad = None
    assert model._has_rebuilt_buckets
    comm = dist.group.WORLD.comm
    kept = comm._tree.holdings.keys_of(comm._channel.group).export()
    residuals = {each.path: each.values for each in kept if each.key == state._key}
    for ours, own in zip(model.parameters(), alone.parameters(), strict=True):
        owed = comm.all_reduce(residuals[f"[{state._numbers[ours]}]"], "mean").wait()
        assert np.abs(owed).max() > 1e-4
        np.testing.assert_allclose(owed.ravel(), own.grad.flatten(), atol=1e-5)

    model, _ = hooked("bf16")
    with model.join():
        train(model, steps=range(2 + dist.get_rank()))
    torch.testing.assert_close(weights_of(model), with_uneven_inputs(), atol=1e-4, rtol=0)
    torch.testing.assert_close(with_sparse_gradients("fp16"), with_sparse_gradients())


WAYS = (with_ddp, with_uneven_inputs, with_sparse_gradients, with_torchs_powersgd, with_zero)
WAYS += (with_fsdp2, with_checkpoints, with_hugging_face)


def train_on_both(rank, size):
    results = {}
    for backend in ("gloo", OURS):
        with world(backend, rank, size):
            results[backend] = {way.__name__: way().numpy() for way in WAYS}
            if backend == OURS:
                check_hooks(size)
    return results


def train_on_forks():
    warnings.simplefilter("ignore")  # torch's and Hugging Face's own
    os.environ["HF_HUB_OFFLINE"] = "1"
    import torch.distributed.checkpoint.state_dict
    import torch.distributed.fsdp
    import torch.distributed.optim  # noqa: F401
    from transformers import GPT2LMHeadModel, Trainer  # noqa: F401

    return fork_ranks(train_on_both, 3)


def test_the_same_weights_as_on_gloo(jobs):
    first, *others = jobs.run(train_on_forks, 1)[0]
    for name, weights in first[OURS].items():
        np.testing.assert_allclose(weights, first["gloo"][name], atol=1e-6, rtol=0, err_msg=name)
        assert all(np.array_equal(weights, other[OURS][name]) for other in others), name
    assert np.array_equal(first[OURS]["with_checkpoints"], first[OURS]["with_fsdp2"])
    assert np.abs(first[OURS]["with_hugging_face"]).max() > 1e-3
