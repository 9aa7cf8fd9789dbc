"""cloudpickle, made to keep tracebacks readable and the caller's classes as they are."""

import io
import linecache
import marshal
import pickle
import types
import weakref
from typing import IO, Any

import cloudpickle

# The classes that travel by value, under the caller's id of each.
_sent: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_received: dict[int, tuple[int, type]] = {}  # by this process's own id


class _TaskPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.sources: dict[str, list[str]] = {}
        self.classes: dict[int, type] = {}

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle would drop the name of its file.
            self.sources[value.co_filename] = linecache.getlines(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)
        recipe = super().reducer_override(value)
        if isinstance(value, type) and recipe is not NotImplemented:
            _sent[id(value)] = self.classes[id(value)] = value
        return recipe


class _ResultPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        # A copy would overwrite the original's methods, and cut them off from the caller's globals.
        if id(value) in _received:
            return _original, (_received[id(value)][0],)
        return super().reducer_override(value)


def dump_task(task: object) -> bytes:
    pickler = _TaskPickler(file := io.BytesIO())
    pickler.dump(task)
    pickler.dump((dict(pickler.sources), dict(pickler.classes)))
    return file.getvalue()


def load_task(file: Any) -> Any:
    unpickler = pickle.Unpickler(file)
    task, (sources, classes) = unpickler.load(), unpickler.load()
    for name, lines in sources.items():  # A cell has no file, and a script none on another host.
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    _received.update({id(copy): (key, copy) for key, copy in classes.items()})
    return task


def dump_result(result: object, file: IO[bytes]) -> None:
    _ResultPickler(file).dump(result)


def _original(key: int) -> type:
    return _sent[key]
