"""How the ZeroMQ sockets at both ends of a line are set up and closed."""

import zmq

from actorcomm.cluster import wire

CONNECT_TIMEOUT_S = 3.0
HEARTBEATS_PER_TIMEOUT = 10
LONGEST_MS = 1 << 30  # 12 days
PROBE = b""  # a frame that means nothing


def open_end(context: wire.Context, kind: int, timeout: float) -> zmq.Socket[bytes]:
    """A socket whose connections end after `timeout` seconds of silence."""
    socket = wire.open_socket(context, kind)
    # Nothing may be dropped. A peer that does not read misses heartbeats, which limits the queue.
    socket.sndhwm = 0
    # With its queue full, ZeroMQ would stop reading heartbeats too, and drop a healthy peer.
    socket.rcvhwm = 0
    milliseconds = int(min(timeout * 1000, LONGEST_MS))
    socket.heartbeat_ivl = max(1, milliseconds // HEARTBEATS_PER_TIMEOUT)
    socket.heartbeat_timeout = milliseconds
    return socket
