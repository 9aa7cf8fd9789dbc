"""One sender's messages keep their order, also from another loop than the mesh's, as in a node."""

import asyncio
import concurrent.futures

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.protocol import records
from tests.cluster.nodes import PATIENCE_S, Probe, do, until


def while_this_loop_is_held(work):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(ac.run, work).result(PATIENCE_S)


@pytest.mark.parametrize("verb", ["call", "send"])
async def test_a_message_from_another_loop_is_copied_at_once_and_keeps_its_place(site, verb):
    a, b = await site.pair()
    far, array = a.ref("x@b"), np.zeros(3)

    async def send():
        waiting = asyncio.create_task(getattr(far, verb)(array))
        await asyncio.sleep(0)
        array[:] = 1
        far.cast(array)
        waiting.cancel()

    while_this_loop_is_held(send())
    await until(lambda: len(b.actor().kept) == 2)
    np.testing.assert_array_equal(b.actor().kept, [[0, 0, 0], [1, 1, 1]])


async def test_a_call_from_another_loop_precedes_the_exit_of_its_sender(site):
    a, b = await site.pair()
    far, sent = a.ref("x@b"), []
    await far.call(do("mailbox_depth"))
    # Within one frame, the receiver would hide a wrong order.
    send = far.peer.connection.send
    far.peer.connection.send = lambda record: sent.append(type(record)) or send(record)

    class Victim(ac.Actor):
        async def on_start(self):
            self.link(far)
            self.continue_with("last words")

        async def handle(self, message):
            asyncio.get_running_loop().call_soon(self.myself().kill)
            await far.call(message)

    async def live():
        async with ac.Supervisor([ac.Child("victim", Victim, restart="temporary")]):
            pass

    while_this_loop_is_held(live())
    await until(lambda: len(b.actor().kept) == 2)
    assert [type(message) for message in b.actor().kept] == [str, ac.Exit]
    assert sent.index(records.Call) < sent.index(records.Loosened)


async def test_a_call_that_times_out_at_a_full_mailbox_keeps_its_place(site):
    a, b = await site.pair()
    await b.top.start_child(ac.Child("small", Probe, mailbox=1))
    far = a.ref("small@b")
    await far.send(do("stall"))
    await far.send(1)
    with pytest.raises(ac.CallTimeout) as late:
        await far.call(2, timeout=0.01)
    await far.send(3)
    await a.ref("x@b").call("all have arrived")
    b.actor("small").go.set()
    await far.call(4)
    assert (late.value.delivered, b.actor("small").kept) == (True, [1, 2, 3, 4])
