"""A job's record in etcd. Only one that was signed with the job's secret is believed."""

import hmac
import zlib
from typing import NamedTuple

from actorcomm.cluster import wire
from actorcomm.cluster.etcd.key import Key
from actorcomm.cluster.etcd.url import EtcdUrl
from actorcomm.cluster.secret import SECRET_REMEDY, Keys
from actorcomm.errors import Disconnected, InvalidArgument
from actorcomm.protocol.arbitration import Offer
from actorcomm.protocol.epochs import Epoch
from actorcomm.protocol.messages import PROTOCOL_VERSION, Message

MAX_RECORD_BYTES = 700 << 10  # A swap carries two, and etcd takes 1.5 MiB in a request.
MAX_RACES = 8  # lost in a row, before a call gives up

_SIGNATURE_BYTES = 32
_VERSION = PROTOCOL_VERSION.to_bytes(4)


class Record(Message, frozen=True, forbid_unknown_fields=True):
    job: str
    epoch: Epoch
    doubt: str = ""  # A token from a node that takes the job for dead. A living job removes it.


class Reading(NamedTuple):
    record: Record
    data: bytes


class Register:
    """Its making blocks. Calls raise as those of `Key` do."""

    def __init__(self, url: EtcdUrl, keys: Keys) -> None:
        self.url, self._keys, self.key = url, keys, Key(url)

    async def read(self) -> Reading | None:
        if (data := await self.key.read()) is None:
            return None
        signature, body = data[:_SIGNATURE_BYTES], data[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._sign(body)):
            raise Disconnected(
                f"{self.url.key} in etcd was written with another secret, or not by actorcomm; "
                f"{SECRET_REMEDY}, or give the job another name"
            )
        try:
            if not body.startswith(_VERSION):
                raise ValueError
            return Reading(wire.decode(zlib.decompress(body[len(_VERSION) :]), Record), data)
        except (ValueError, zlib.error):
            raise InvalidArgument(
                f"{self.url.key} in etcd was written by another version of actorcomm; install "
                "the same on every host, or give the job another name"
            ) from None

    async def swap(self, old: Reading | None, record: Record) -> bool:
        body = _VERSION + zlib.compress(wire.encode(record), 1)
        if len(data := self._sign(body) + body) > MAX_RECORD_BYTES:
            raise Disconnected(
                f"the job's record has {len(data)} bytes, and etcd takes {MAX_RECORD_BYTES}"
            )
        return await self.key.swap(old.data if old else None, data)

    async def arbitrate(self, job: str, offer: Offer) -> Epoch | None:
        """Returns the epoch that stands."""
        for _ in range(MAX_RACES):
            reading = await self.read()
            if reading is not None and reading.record.job != job:
                raise Disconnected(f"{self.url.key} in etcd now belongs to another job")
            standing = reading.record.epoch if reading else None
            if offer.replaces(standing):
                standing = offer.epoch
            elif reading is None or not reading.record.doubt:
                return standing
            assert standing is not None
            if await self.swap(reading, Record(job, standing)):
                return standing
        raise Disconnected(f"{self.url.key} in etcd keeps changing")

    async def remove(self, job: str) -> None:
        if (reading := await self.read()) is not None and reading.record.job == job:
            await self.key.delete(reading.data)

    def _sign(self, body: bytes) -> bytes:
        """With the key's name, so that one job's record cannot pass for another's."""
        return hmac.digest(self._keys.record_key, f"{self.url.key}\n".encode() + body, "sha256")
