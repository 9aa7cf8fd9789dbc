"""xoscar. As a program, it runs a pool at the address in its argument."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator

import xoscar

from actorcomm.actors import run
from actorcomm.cli.bench.actors.work import Adder, Driver, free_port, server


class XoscarAdder(Adder, xoscar.Actor):  # type: ignore[misc]
    pass


class XoscarDriver(Driver):
    async def _cast_all(self, numbers: range) -> None:
        cast = self.cast
        for number in numbers:
            await cast(number)


@contextlib.asynccontextmanager
async def local() -> AsyncIterator[Driver]:
    async with await xoscar.create_actor_pool("127.0.0.1", n_process=0) as pool:
        ref = await xoscar.create_actor(XoscarAdder, address=pool.external_address)
        yield XoscarDriver(ref.handle, ref.handle.tell)


@contextlib.asynccontextmanager
async def remote() -> AsyncIterator[Driver]:
    address = f"127.0.0.1:{(port := free_port())}"
    with server(["-m", __name__, address], port):
        ref = await xoscar.create_actor(XoscarAdder, address=address)
        yield XoscarDriver(ref.handle, ref.handle.tell)


async def _serve(address: str) -> None:
    async with await xoscar.create_actor_pool(address, n_process=0):
        await asyncio.Event().wait()


if __name__ == "__main__":
    run(_serve(sys.argv[1]))
