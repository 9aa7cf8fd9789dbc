"""Runs both sides of the page's ports and of its tables' rows, against the real libraries."""

import re
import warnings

import numpy as np
import pytest

from tests.jobs import ROOT

PAGE = (ROOT / "docs/migrating.md").read_text()


def rows_under(heading):
    table = re.search(rf"\| {heading} \| actorcomm \|\n\|---\|---\|\n(.*?)\n\n", PAGE, re.S)[1]
    return [re.fullmatch(r"\| `(.*)` \| `(.*)` \|", row).groups() for row in table.splitlines()]


def plain(value):
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def sides_of_port(heading):
    lines = re.search(rf"## {heading}.*?```diff\n(.*?)```", PAGE, re.S)[1].splitlines()
    return ["\n".join(line[1:] for line in lines if line[0] != other) for other in "+-"]


def heat(code, names):
    exec(code, scope := dict(names))
    return scope["rod"]


def train(code, names):
    import torch
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    from actorcomm.torch import Trainer

    torch.manual_seed(0)
    x, model = torch.randn(300, 5), torch.nn.Linear(5, 2)
    y = (x[:, 0] > x[:, 1]).long()
    scope = names | {
        "model": model,
        "train_set": TensorDataset(x[:200], y[:200]),
        "test_set": TensorDataset(x[200:], y[200:]),
        "cross_entropy": torch.nn.functional.cross_entropy,
        "DataLoader": DataLoader,
        "DistributedSampler": DistributedSampler,
        "DistributedDataParallel": torch.nn.parallel.DistributedDataParallel,
        "Trainer": Trainer,
    }
    exec(code, scope)
    return np.append(model.weight.detach().numpy(), scope["accuracy"])


def compare_rows(comm, heading):
    rank, size, root = comm.rank, comm.size, comm.size - 1
    names = {"comm": comm, "np": np, "rank": rank, "size": size, "root": root}
    names |= {"left": (rank - 1) % size, "right": (rank + 1) % size}
    if heading == "mpi4py":
        from mpi4py import MPI

        names, convert = names | {"MPI": MPI, "world": MPI.COMM_WORLD}, np.asarray
    else:
        import torch
        import torch.distributed as dist

        warnings.filterwarnings("ignore", "`torch.distributed.all_reduce_coalesced`")
        dist.init_process_group("gloo")
        names, convert = names | {"torch": torch, "dist": dist}, torch.from_numpy

    def outcome(code):
        rng = np.random.default_rng(rank)

        def array(length):
            return convert(size * rng.integers(-99, 99, (length, 2)).astype(np.float32))

        data = {"x": array(3), "y": None, "z": array(3), "whole": array(3 * size)}
        data |= {"parts": [array(3) for _ in range(size)], "value": {"from": [rank, "text"]}}
        exec(code, scope := names | data)
        if "dist.reduce(" in code and rank != root:  # torch leaves anything there.
            scope["y"] = None
        if "gather(x" in code and "root" in code:  # torch has filled `parts` as `y`.
            scope["parts"] = None
        return {name: plain(scope[name]) for name in data}

    port, run = ("An mpi4py program", heat) if heading == "mpi4py" else ("A DDP script", train)
    np.testing.assert_allclose(*(run(code, names) for code in sides_of_port(port)), rtol=1e-5)
    return [(theirs, outcome(theirs), outcome(ours)) for theirs, ours in rows_under(heading)]


@pytest.mark.parametrize(
    ("heading", "ranks", "options"),
    [
        ("torch.distributed", 2, {"environment": {"GLOO_SOCKET_IFNAME": "lo"}}),
        ("mpi4py", 3, {"transport": "mpi"}),
    ],
)
def test_both_sides_of_each_port_and_row_give_the_same(jobs, heading, ranks, options):
    results = jobs.start(compare_rows, ranks, heading, **options).results()
    assert len(results) == ranks
    for rows in results.values():
        assert len(rows) > 15
        for code, theirs, ours in rows:
            assert ours == theirs, code
