"""A rank of the training benchmark's contest, with a model that takes no time."""

import sys

import torch

from actorcomm.cli.bench.train import contest_rank, workloads


def make_workload(name):
    torch.manual_seed(0)
    return workloads.on_noise(workloads.GPT(4, 8, 2), 2)


if __name__ == "__main__":
    contest_rank.make_workload = make_workload
    contest_rank.main(*sys.argv[1:])
