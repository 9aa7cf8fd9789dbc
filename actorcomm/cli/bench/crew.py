"""A benchmark's ranks, and the lines of JSON by which it directs them."""

import contextlib
import json
import select
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any, Self

from actorcomm.errors import ActorcommError

TIMEOUT_S = 300.0
STOP_S = 10.0


class Line:
    """One rank's connection. An idle rank blocks on it, and takes no time from the others."""

    def __init__(self, connection: socket.socket) -> None:
        with connection:
            self._file, self._descriptor = connection.makefile("rw"), connection.fileno()

    @classmethod
    def to_benchmark(cls, address: str) -> Self:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address)
        return cls(connection)

    def send(self, **fields: Any) -> None:
        self._file.write(json.dumps(fields) + "\n")
        self._file.flush()

    def receive(self) -> dict[str, Any]:
        text = self._file.readline()
        if not text:
            raise EOFError
        fields: dict[str, Any] = json.loads(text)
        return fields

    def has_news(self) -> bool:
        """Whether a first order has come, or the other end has gone."""
        return bool(select.select([self._descriptor], [], [], 0)[0])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(json.loads, self._file)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()


class Crew:
    """Runs each of the `commands` with the address to call as its last argument."""

    def __init__(
        self, name: str, commands: Sequence[Sequence[str]], ends_by_itself: bool = True
    ) -> None:
        self.name, self._commands, self._ends_by_itself = name, commands, ends_by_itself
        self._launchers: list[subprocess.Popen[bytes]] = []
        self.lines: list[Line] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="actorcomm-"))
            self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.bind(f"{folder}/bench")
            self._listener.listen(1024)
            self._listener.settimeout(0.2)
            self._log = stack.enter_context(open(f"{folder}/log", "a+", errors="replace"))
            stack.callback(self._stop)
            for command in self._commands:
                launcher = subprocess.Popen(
                    [*command, f"{folder}/bench"],
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=subprocess.STDOUT,
                )
                self._launchers.append(launcher)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def accept(self, patience_s: float = TIMEOUT_S) -> Line:
        """`patience_s` is for each answer on it."""
        deadline = time.monotonic() + TIMEOUT_S
        while all(each.poll() is None for each in self._launchers) and time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                connection, _ = self._listener.accept()
                connection.settimeout(patience_s)
                self.lines.append(Line(connection))
                return self.lines[-1]
        raise self._failure()

    def hear(self, line: Line) -> dict[str, Any]:
        try:
            return line.receive()
        except (EOFError, OSError):
            raise self._failure() from None

    def ask_all(self, **order: Any) -> list[dict[str, Any]]:
        for line in self.lines:
            with contextlib.suppress(OSError):  # Hearing from it fails next, with the reason.
                line.send(**order)
        return [self.hear(line) for line in self.lines]

    def _failure(self) -> ActorcommError:
        self._stop()
        self._log.seek(0)
        return ActorcommError(f"the ranks of {self.name} failed:\n{self._log.read()[-3000:]}")

    def _stop(self) -> None:
        if not self._ends_by_itself:
            for launcher in self._launchers:
                launcher.terminate()
        for line in self.lines:
            line.close()
        self._listener.close()
        for end in (subprocess.Popen.terminate, subprocess.Popen.kill):
            deadline = time.monotonic() + STOP_S
            for launcher in self._launchers:
                try:
                    launcher.wait(max(0, deadline - time.monotonic()))
                except subprocess.TimeoutExpired:
                    end(launcher)
        for launcher in self._launchers:
            launcher.wait()
