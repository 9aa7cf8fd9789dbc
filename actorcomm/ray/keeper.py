"""The Ray actor that holds a node's resources, and has that node as its child."""

import os
from collections.abc import Mapping
from typing import NamedTuple

import ray

from actorcomm.spawning.child import ChildNode, Output, Report
from actorcomm.spawning.papers import Charter

QUIET_S = 0.25


class Machine(NamedTuple):
    id: str
    host: str


class News(NamedTuple):
    outputs: list[Output]
    report: Report | None  # once the node has ended


class Keeper:
    """Ray ends it with the driver, and the kernel ends the node with it."""

    def start(self, charter: Charter, task: bytes, variables: Mapping[str, str]) -> Machine:
        context, host = ray.get_runtime_context(), ray.util.get_node_ip_address()
        # Ray may show all GPUs to an actor that has none, and counts threads for one process.
        gpus = ",".join(context.get_accelerator_ids().get("GPU", ()))
        given = {**variables, "CUDA_VISIBLE_DEVICES": gpus}
        cpus = int(context.get_assigned_resources().get("CPU", 0))
        if os.environ.get("OMP_NUM_THREADS") in (None, str(max(1, cpus))):
            given["OMP_NUM_THREADS"] = str(max(1, cpus // charter.ranks))
        self._node = ChildNode(charter, task, given, host)
        return Machine(context.get_node_id(), host)

    def listen(self, stop: bool) -> News:
        node = self._node
        if stop:
            node.stop()
        outputs = node.read(QUIET_S)
        return News(outputs, node.report() if node.has_ended else None)
