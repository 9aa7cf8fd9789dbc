"""What `--join etcd://HOST:PORT,.../JOB` says."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from actorcomm.cluster.addresses import parse_address
from actorcomm.errors import InvalidArgument
from actorcomm.protocol.joining import Address

DEFAULT_PORT = 2379

_URL = re.compile(r"etcd(?P<tls>s?)://(?P<endpoints>[^/]+)/(?P<job>[\w.-][\w./-]{0,199})", re.ASCII)


class EtcdUrl(NamedTuple):
    endpoints: tuple[Address, ...]
    job: str
    tls: bool = False

    def __str__(self) -> str:
        return f"etcd{'s' * self.tls}://{','.join(map(str, self.endpoints))}/{self.job}"

    @property
    def key(self) -> str:
        return f"/actorcomm/{self.job}"


def is_url(text: str) -> bool:
    return "://" in text


def parse_url(option: str, texts: Sequence[str]) -> EtcdUrl | None:
    """The one URL among these, if there is any."""
    if not (urls := list(filter(is_url, texts))):
        return None
    if any("@" in url for url in urls):  # The text is not repeated, since it has a password.
        raise InvalidArgument(
            f"{option} takes no user or password; set ETCDCTL_USER and ETCDCTL_PASSWORD"
        )
    if len(urls) == 1 and (match := _URL.fullmatch(urls[0])):
        hosts = match["endpoints"].split(",")
        endpoints = (parse_address(option, host, default_port=DEFAULT_PORT) for host in hosts)
        return EtcdUrl(tuple(endpoints), match["job"], bool(match["tls"]))
    raise InvalidArgument(
        f"{option} takes one etcd://HOST:PORT/JOB, such as etcd://db-0,db-1:{DEFAULT_PORT}/run-7, "
        "where JOB is up to 200 letters, digits and any of . _ - /; "
        f"got {' and '.join(map(repr, urls))}"
    )
