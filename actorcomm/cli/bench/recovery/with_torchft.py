"""A replica group of one rank under torchft, or with the argument `serve`, their lighthouse."""

import socket
import sys
import time
from datetime import timedelta
from typing import Any

from actorcomm.cli.bench.recovery.work import Brief, Work

# How long the lighthouse waits for a replica that may be alive, and how often it looks.
JOIN_TIMEOUT_MS, TICK_MS = 100, 10


def serve(brief: Brief) -> None:
    from torchft.coordination import LighthouseServer

    _lighthouse = LighthouseServer(
        bind=brief.coordinator,
        min_replicas=brief.seats - 1,
        join_timeout_ms=JOIN_TIMEOUT_MS,
        quorum_tick_ms=TICK_MS,
        heartbeat_timeout_ms=int(brief.timeout * 1000),
    )
    while brief.is_wanted:
        time.sleep(1)


def main(brief: Brief) -> None:
    # Its servers advertise this name, which all of the benchmark's hosts share.
    socket.gethostname = lambda: brief.address
    import torch
    import torch.distributed as dist
    import torchft

    work, timeout = Work(brief, brief.host), timedelta(seconds=brief.timeout)

    def load(state: dict[str, Any]) -> None:
        work.weights[:] = state["weights"].numpy()

    store = dist.TCPStore(brief.address, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout),
        load_state_dict=load,
        state_dict=lambda: {"weights": torch.from_numpy(work.weights)},
        min_replica_size=brief.seats - 1,
        use_async_quorum=False,  # There is no forward pass to hide it behind.
        timeout=timeout,
        rank=0,
        world_size=1,
        store_addr=brief.address,
        store_port=store.port,
        lighthouse_addr=f"http://{brief.coordinator}",
        replica_id=f"host_{brief.host}",
        hostname=brief.address,
    )
    while brief.is_wanted:
        manager.start_quorum()
        step = manager.current_step()
        manager.allreduce(torch.from_numpy(work.fill(step)), reduce_op=dist.ReduceOp.SUM).wait()
        if manager.should_commit():
            work.commit(step)


if __name__ == "__main__":
    (serve if "serve" in sys.argv else main)(Brief.given())
