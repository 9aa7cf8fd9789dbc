"""One key in etcd, through whichever endpoint answers. The client blocks, so threads call it."""

import asyncio
import base64
import json
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from actorcomm.cluster.addresses import in_thread
from actorcomm.cluster.etcd.credentials import find_credentials
from actorcomm.cluster.etcd.url import EtcdUrl
from actorcomm.errors import Disconnected, InvalidArgument, install_command, printable

if TYPE_CHECKING:
    from etcd3gw.client import Etcd3Client

SILENCE_S = 2.0  # after which the next endpoint is tried
CALL_TIMEOUT_S = 10.0  # at one endpoint, with the name's lookup and the login
MAX_QUOTED = 200  # characters of what a server says

_NO_TOKEN = "user name is empty"
_OLD_TOKEN = ("invalid auth token", "revision of auth store is old", "is not enabled")
_DENIALS = ("authentication failed", "permission denied", _NO_TOKEN)

T = TypeVar("T")


class Key:
    """Its making blocks. A call raises `Disconnected`, or `InvalidArgument` if etcd denies it.

    A write may have happened though it raises or gives False, since its answer may be lost.
    """

    def __init__(self, url: EtcdUrl) -> None:
        try:
            from etcd3gw.client import Etcd3Client
        except ImportError:
            raise InvalidArgument(
                f"--join etcd:// needs the etcd extra: run {install_command('etcd')}"
            ) from None
        self._name, self._credentials = url.key, find_credentials()
        self._endpoints = list(url.endpoints)  # The first is the one that answered last.
        self._clients: dict[tuple[str, int], Etcd3Client] = {}
        scheme = "https" if url.tls or self._credentials.need_tls else "http"
        for host, port in url.endpoints:
            client = Etcd3Client(host, port, scheme, timeout=SILENCE_S, api_path="/v3/")
            session = client.session
            session.verify = self._credentials.authority or True
            session.cert = self._credentials.identity
            # The password goes to that endpoint alone, and no variable overrides the authority.
            session.trust_env, session.max_redirects = False, 0
            self._clients[host, port] = client

    @property
    def host(self) -> str:
        return self._endpoints[0].host

    async def read(self) -> bytes | None:
        return next(iter(await self._call(lambda client: client.get(self._name))), None)

    async def swap(self, old: bytes | None, new: bytes) -> bool:
        if old is None:
            return await self._call(lambda client: client.create(self._name, new))
        return await self._call(lambda client: client.replace(self._name, old, new))

    async def delete(self, old: bytes) -> None:
        key, value = (base64.b64encode(each).decode() for each in (self._name.encode(), old))
        transaction = {
            "compare": [{"key": key, "target": "VALUE", "result": "EQUAL", "value": value}],
            "success": [{"request_delete_range": {"key": key}}],
        }
        await self._call(lambda client: client.transaction(transaction))

    def close(self) -> None:
        for client in self._clients.values():
            client.session.close()

    async def _call(self, request: Callable[["Etcd3Client"], T]) -> T:
        troubles = {}
        for endpoint in list(self._endpoints):
            try:
                async with asyncio.timeout(CALL_TIMEOUT_S):
                    return await in_thread(partial(self._ask, self._clients[endpoint], request))
            except Exception as error:  # The client passes on whatever a strange answer causes.
                trouble = troubles[endpoint] = self._describe(error)
                is_denied = any(denial in _complaint(error) for denial in _DENIALS)
            if "CommonName" in trouble:
                raise InvalidArgument(
                    f"etcd at {endpoint} has users, so it takes no certificate with a common name "
                    "from this client; give ETCDCTL_CERT one without, and set ETCDCTL_USER"
                )
            if is_denied:
                raise InvalidArgument(
                    f"etcd at {endpoint} denies access ({trouble}); set ETCDCTL_USER and "
                    f"ETCDCTL_PASSWORD for a user that may read and write {self._name}"
                )
            self._endpoints.append(self._endpoints.pop(0))
        causes = "; ".join(f"{each}: {troubles[each]}" for each in sorted(troubles))
        raise Disconnected(f"cannot use etcd at {causes}")

    def _ask(self, client: "Etcd3Client", request: Callable[["Etcd3Client"], T]) -> T:
        headers = client.session.headers
        login = {"name": self._credentials.user, "password": self._credentials.password}
        for _ in range(2):  # with an old token, and with none
            try:
                return request(client)
            except Exception as error:
                # Whatever the cause: an etcd that has lost its data hangs on an earlier token.
                token, complaint = headers.pop("Authorization", None), _complaint(error)
                logs_in = _NO_TOKEN in complaint and self._credentials.user
                if not (logs_in or (token and any(each in complaint for each in _OLD_TOKEN))):
                    raise
            if logs_in:
                answer = client.post(client.get_url("/auth/authenticate"), json=login)
                headers["Authorization"] = answer["token"]
        return request(client)

    def _describe(self, error: Exception) -> str:
        text, password = _complaint(error).strip(), self._credentials.password
        return printable((text.replace(password, "***") if password else text)[:MAX_QUOTED])


def _complaint(error: BaseException) -> str:
    """What the server said, or else the innermost cause, which the layers above only wrap."""
    if error.__context__ is None and (body := getattr(error, "detail_text", None)):
        try:
            return str(json.loads(body)["message"])
        except (ValueError, LookupError, TypeError):
            return f"it answered {body}"
    while not isinstance(error, TimeoutError) and (cause := error.__cause__ or error.__context__):
        error = cause
    if isinstance(error, TimeoutError):
        return "it did not answer"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
