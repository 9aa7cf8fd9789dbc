"""HTTP for scrapers, none of which can hold up the node, or keep the others out."""

import contextlib
import logging
import socket
import socketserver
import sys
import threading
import time
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.registry import Collector

MAX_CONNECTIONS = 16  # One more cuts off the oldest.
MAX_THREADS = 4 * MAX_CONNECTIONS  # with those whose connections have been cut off
CONNECTION_S = 10.0  # in all, however it trickles
POLL_S = 0.5

log = logging.getLogger("actorcomm")


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, listener: socket.socket, collector: Collector) -> None:
        registry = CollectorRegistry()
        registry.register(collector)
        handler = MetricsHandler.factory(registry)
        super().__init__(listener.getsockname(), handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        listener.setblocking(False)  # A caller may have gone again by the time it is accepted.
        self._deadlines: dict[socket.socket, float] = {}  # the oldest first
        self._changing = threading.Lock()

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, args=[POLL_S], daemon=True).start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        with self._changing:
            if has_room := len(self._deadlines) < MAX_THREADS:
                self._deadlines[request] = time.monotonic() + CONNECTION_S
            return has_room

    def service_actions(self) -> None:
        """After each new connection, and each poll."""
        with self._changing:
            surplus, now = len(self._deadlines) - MAX_CONNECTIONS, time.monotonic()
            for place, (connection, deadline) in enumerate(self._deadlines.items()):
                if place < surplus or now > deadline:
                    with contextlib.suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)

    def shutdown_request(self, request: Any) -> None:
        with self._changing:
            self._deadlines.pop(request, None)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # That is the scraper's trouble.
            log.exception("a scrape of the metrics failed")
