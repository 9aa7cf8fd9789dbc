"""The memory of many actors, and of a sender that is too fast for its receiver."""

import asyncio
import os
import time
from pathlib import Path
from typing import Any

from actorcomm.actors import Child, Supervisor
from actorcomm.cli.bench.actors import ours

MESSAGE_BYTES = 16 << 10
TIMES_FASTER = 10
SAMPLES = 10


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


async def crowd(actors: int) -> dict[str, Any]:
    before = resident_bytes(os.getpid())
    names = [str(number) for number in range(1, actors + 1)]
    async with Supervisor(Child(name, ours.OurAdder) for name in names) as supervisor:
        answers = [await supervisor[name].call(int(name)) == int(name) + 1 for name in names]
        after = resident_bytes(os.getpid())
    return {"correct": all(answers), "bytes": after, "bytes_per_actor": (after - before) / actors}


async def flood(seconds: float, is_remote: bool) -> dict[str, Any]:
    """Samples are of both processes together."""
    samples: list[int] = []
    sent = 0
    async with ours.start(ours.Sluggard, is_remote) as (ref, pid):
        await ref.call(b"")
        began = time.monotonic()
        while len(samples) < SAMPLES:
            for _ in range(TIMES_FASTER * ours.MESSAGES_PER_PAUSE):
                await ref.send(sent.to_bytes(8).ljust(MESSAGE_BYTES, b"."))
                sent += 1
            await asyncio.sleep(ours.PAUSE_S)
            if time.monotonic() - began >= seconds * (len(samples) + 1) / SAMPLES:
                samples.append(sum(map(resident_bytes, {pid, os.getpid()})))
        is_correct = await ref.call(b"", timeout=60) == sent
    return {"correct": is_correct, "sent_bytes": sent * MESSAGE_BYTES, "bytes": samples}
