"""Tells a frozen rank from a busy one.

ZeroMQ's own thread answers ZMTP heartbeats without the GIL, so a rank that computes stays alive.
The kernel still accepts connections for a frozen process, so only a finished handshake counts.
"""

import asyncio

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from actorcomm.cluster import wire
from actorcomm.cluster.secret import Keys

LONGEST_INTERVAL_S = 0.25


def open_responder(context: zmq.asyncio.Context, keys: Keys) -> tuple[zmq.asyncio.Socket, int]:
    """The rank's end, and its port. Nobody ever reads from it or writes to it."""
    socket = wire.open_socket(context, zmq.DEALER)
    keys.secure_as_rank(socket)
    socket.bind("tcp://127.0.0.1:*")
    return socket, int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])


async def until_silent(context: zmq.asyncio.Context, keys: Keys, port: int, timeout: float) -> None:
    """Return once the rank at this port has given no sign of life for `timeout` seconds.

    A missed heartbeat cuts the link after half that time. The other half is for reconnecting,
    which is all that happens when the whole job was suspended and resumed.
    """
    with wire.open_socket(context, zmq.DEALER) as socket:
        keys.secure_as_node(socket)
        socket.heartbeat_ivl = socket.reconnect_ivl = _ms(min(timeout / 10, LONGEST_INTERVAL_S))
        socket.heartbeat_timeout = _ms(timeout / 2)
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        with socket.get_monitor_socket(events) as monitor:
            socket.connect(f"tcp://127.0.0.1:{port}")
            try:
                async with asyncio.timeout(timeout) as limit:
                    while True:
                        event = parse_monitor_message(await monitor.recv_multipart())["event"]
                        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                            limit.reschedule(None)
                        elif limit.when() is None:
                            limit.reschedule(asyncio.get_running_loop().time() + timeout / 2)
            except TimeoutError:
                return
            finally:
                if not socket.closed:
                    # ZeroMQ's thread would block on an event that no monitor is left to take.
                    socket.monitor(None, 0)


def _ms(seconds: float) -> int:
    return max(1, int(min(seconds * 1000, 2**31 - 1)))
