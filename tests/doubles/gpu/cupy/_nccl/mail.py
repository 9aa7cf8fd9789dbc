"""Messages between the ranks of a communicator, as files. Nobody can tell that a peer has died."""

import json
import os
import time

import numpy as np

from cupy import _machine
from cupy._nccl.errors import SYSTEM, misuse

ID_BYTES = 128
NAP_S = 0.002


def new_id():
    unique_id = os.urandom(ID_BYTES)
    _folder(unique_id).mkdir()
    return unique_id


def _folder(unique_id):
    return _machine.FOLDER / f"nccl-{unique_id[:12].hex()}"


class Mail:
    def __init__(self, unique_id, rank, size):
        self.rank, self.size, self._folder = rank, size, _folder(unique_id)
        if not self._folder.exists():
            raise misuse("the id does not come from get_unique_id", SYSTEM)

    def meet(self, topic, header):
        """Every rank's header, once all have given theirs."""
        try:
            self.post([f"{topic}.{self.rank}"], header)
        except FileExistsError:
            raise misuse("an id was used for a second communicator, or a rank twice") from None
        return [self._hear(topic, rank) for rank in range(self.size)]

    def _hear(self, topic, rank):
        while not self.holds(f"{topic}.{rank}"):
            time.sleep(NAP_S)
        return json.loads((self._folder / f"{topic}.{rank}").read_bytes())

    def post(self, names, header, payload=b""):
        draft = self._folder / f"draft.{os.urandom(8).hex()}"
        with open(draft, "wb") as file:
            file.write(json.dumps(header).encode() + b"\n")
            file.write(payload)
        try:
            for name in names:
                os.link(draft, self._folder / name)
        finally:
            draft.unlink()

    def holds(self, name):
        return os.path.exists(f"{self._folder}/{name}")

    def take(self, name):
        with open(self._folder / name, "rb") as file:
            header, payload = json.loads(file.readline()), file.read()
        (self._folder / name).unlink()
        return header, np.frombuffer(payload, np.uint8)
