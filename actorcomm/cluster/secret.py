"""The job's secret, and the keys that come from it."""

import contextlib
import hmac
import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import zmq
from zmq.utils import z85

from actorcomm.errors import InvalidArgument

SECRET_VARIABLE = "ACTORCOMM_SECRET"
SECRET_REMEDY = (
    f"set the same {SECRET_VARIABLE} on every host, or copy ~/.config/actorcomm/secret to each"
)
WRONG_SECRET = f"it has another secret, or is no actorcomm node; {SECRET_REMEDY}"


def find_secret() -> str:
    """The secret from the environment, or else from a private file that is made on first use."""
    if secret := os.environ.get(SECRET_VARIABLE):
        return secret
    path = secret_path()
    try:
        path = path.expanduser()
        if not path.exists():
            _create(path)
        if path.stat().st_mode & 0o077:
            raise InvalidArgument(f"other users can read the secret in {path}; chmod 600 it")
        secret = path.read_text(errors="surrogateescape").strip()
    except (OSError, RuntimeError) as error:
        raise InvalidArgument(
            f"cannot keep a secret in {path} ({error}); set {SECRET_VARIABLE} instead"
        ) from error
    if not secret:
        raise InvalidArgument(f"the secret in {path} is empty; delete the file to get a new one")
    return secret


def secret_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "actorcomm", "secret")


def _create(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{secrets.token_hex(8)}")
    draft.touch(mode=0o600, exist_ok=False)
    try:
        draft.write_text(secrets.token_hex(32) + "\n")
        # A link appears whole or not at all, and loses to a job that started at the same moment.
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
    finally:
        draft.unlink()


@dataclass(frozen=True, slots=True)
class Keys:
    """Everyone who holds the secret derives the same keys."""

    secret: str = field(repr=False)

    @property
    def broker_token(self) -> bytes:
        return self._derive("broker")

    @property
    def payload_key(self) -> bytes:
        return self._derive("payload")

    @property
    def record_key(self) -> bytes:
        return self._derive("record")

    @property
    def rank_public_key(self) -> bytes:
        return zmq.curve_public(self._curve_key("rank"))

    def secure_as_node(self, socket: zmq.Socket[Any]) -> None:
        """The socket's context must also run a `Doorkeeper`."""
        socket.curve_server = True
        socket.curve_secretkey = self._curve_key("node")

    def secure_as_rank(self, socket: zmq.Socket[Any]) -> None:
        socket.curve_serverkey = zmq.curve_public(self._curve_key("node"))
        socket.curve_publickey = self.rank_public_key
        socket.curve_secretkey = self._curve_key("rank")

    def _curve_key(self, role: str) -> bytes:
        key: bytes = z85.encode(self._derive(role))
        return key

    def _derive(self, purpose: str) -> bytes:
        return hmac.digest(os.fsencode(self.secret), f"actorcomm {purpose}".encode(), "sha256")
