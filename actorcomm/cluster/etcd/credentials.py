"""How a node and etcd know each other, from the variables that etcdctl reads."""

import os
import ssl
from dataclasses import dataclass, field

from actorcomm.errors import InvalidArgument


@dataclass(frozen=True, slots=True)
class Credentials:
    authority: str | None
    identity: tuple[str, str] | None  # the files of a certificate and its key
    user: str
    password: str = field(repr=False)

    @property
    def need_tls(self) -> bool:
        return bool(self.authority or self.identity)


def find_credentials() -> Credentials:
    authority, certificate, key, user, password = (
        os.environ.get(f"ETCDCTL_{name}", "")
        for name in ("CACERT", "CERT", "KEY", "USER", "PASSWORD")
    )
    if not password:
        user, _, password = user.partition(":")
    if bool(user) != bool(password):
        raise InvalidArgument("set both ETCDCTL_USER and ETCDCTL_PASSWORD, or neither")
    if bool(certificate) != bool(key):
        raise InvalidArgument("set both ETCDCTL_CERT and ETCDCTL_KEY, or neither")
    context, files = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ""
    try:
        if authority:
            files = f"ETCDCTL_CACERT, {authority!r}"
            context.load_verify_locations(authority)
        if certificate:
            files = f"ETCDCTL_CERT and ETCDCTL_KEY, {certificate!r} and {key!r}"
            context.load_cert_chain(certificate, key, password="")  # Or it would ask for one.
    except OSError as error:
        raise InvalidArgument(
            f"cannot load {files} ({error.strerror}); give PEM files that are not encrypted"
        ) from None
    return Credentials(authority or None, (certificate, key) if key else None, user, password)
