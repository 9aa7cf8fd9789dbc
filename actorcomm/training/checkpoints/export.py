"""Writes a model as a plain safetensors file, once on each disk that a member sees."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from actorcomm import storage
from actorcomm.arrays import foreign
from actorcomm.arrays.dtypes import Array
from actorcomm.comm import offers
from actorcomm.comm.engine import Engine
from actorcomm.comm.exchanges import digest
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import Party, Raised, Steps
from actorcomm.errors import CheckpointError, InvalidArgument
from actorcomm.rank.communicator import Communicator
from actorcomm.rank.holdings import fetch
from actorcomm.rank.saving import attempt, list_problems
from actorcomm.storage import Marker, plain
from actorcomm.training.checkpoints.meetings import outlasting
from actorcomm.training.script import Waits, outcome

SIGNATURE = "export()"
FILE_NAME = "model" + plain.SUFFIX


def export_model(comm: Communicator, path: object, tensors: Mapping[str, Any]) -> Waits[Path]:
    """`path` is a folder, or a file that ends in .safetensors. Returns the file."""

    def prepare() -> Operation[Path]:
        try:
            file = storage.as_folder("path", path)
            file = file if file.suffix == plain.SUFFIX else file / FILE_NAME
            arrays, problem = {name: _view(name, each) for name, each in tensors.items()}, ""
        except InvalidArgument as error:
            file, arrays, problem = Path(), {}, str(error)
        procedure = partial(_export, comm._engine, file, arrays, problem)
        return comm._channel.submit(outlasting(SIGNATURE, procedure))

    return outcome(comm._start("export", prepare))


def _view(name: str, value: object) -> Array:
    is_numpys = isinstance(value, np.ndarray | np.generic)
    array = np.asarray(value) if is_numpys else foreign.view(value, repr(name))
    if array is None:
        raise InvalidArgument(f"{name!r} is a {type(value).__name__}, and must be an array")
    plain.check_entry(name, array.dtype.name)
    return array


def _export(
    engine: Engine, file: Path, arrays: dict[str, Array], problem: str, party: Party
) -> Steps:
    tell = partial(offers.tell, SIGNATURE, party=party)
    # Past this, all have committed the same steps. So a rank on its way out writes nothing else.
    tokens, problems = zip(*(yield from tell((storage.new_token(), problem))), strict=True)
    if any(problems):
        return _failure(party, problems)
    purpose = f"export-{digest(bytes(Path(file.name))).hex()}"
    marker = Marker(file.parent, purpose, tokens[0])
    found = yield from attempt(engine, marker.identify)
    disks, problems = zip(*(yield from tell(found)), strict=True)
    if not any(problems):

        def write() -> None:
            plain.write(file, {name: fetch(each) for name, each in arrays.items()}, marker.path)

        writes = disks.index(disks[party.place]) == party.place
        _, problem = yield from attempt(engine, write if writes else None)
        problems = tuple((yield from tell(problem)))
    marker.remove()
    yield from tell("tidied")
    return _failure(party, problems) if any(problems) else file


def _failure(party: Party, problems: tuple[str, ...]) -> Raised:
    return Raised(CheckpointError(f"export() failed {list_problems(party.ranks, problems)}"))
