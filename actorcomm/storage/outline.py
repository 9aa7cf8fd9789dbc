"""A nested value as an *outline* in JSON, and the arrays that it names. Nothing is pickled.

What JSON has exactly stands for itself. All else is an object with one key, which says its kind.
"""

import base64
import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from actorcomm.errors import CheckpointError, InvalidArgument

Array = npt.NDArray[Any]

MAX_DEPTH = 100
MAX_NAME_CHARACTERS = 200
MAX_EXACT_INT = 1 << 53  # Other readers of JSON would round larger ones.
OUTLINE = "__outline__"
TYPED = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("bfloat16", "float16", "float32", "float64", "complex64"),
)
_LONG = ("longdouble", "clongdouble")  # Their bits mean different things on different machines.
_RAW = {np.dtype(name): name for name in (*_LONG, "complex128")}  # safetensors lacks these.


class Leaf(NamedTuple):
    """An array, and the kind of thing that it is to be again when it is read."""

    array: Any  # numpy's, or one with a shape and a dtype that the writer's `fetch` takes
    library: str = "numpy"
    device: str = "cpu"


class Flat(NamedTuple):
    """A value that is ready to be written. Its arrays have not been copied."""

    outline: bytes
    arrays: dict[str, Any]


Adopt = Callable[[object, str], Leaf | None]  # for what is not numpy's or plain, and its path
Revive = Callable[[Leaf], Any]


def flatten(value: object, what: str, adopt: Adopt = lambda value, path: None) -> Flat:
    writer = _Writer(what, adopt)
    outline = json.dumps(writer.node(value, (), False), separators=(",", ":"))
    return Flat(outline.encode(), writer.arrays)


def as_tensors(flat: Flat, fetch: Callable[[Any], Array]) -> dict[str, Array]:
    """What goes in the file."""
    tensors = {OUTLINE: np.frombuffer(flat.outline, np.uint8)}
    for name, source in flat.arrays.items():
        array = np.asarray(fetch(source), _native(source.dtype), order="C")
        tensors[name] = array if array.dtype.name in TYPED else array.reshape(-1).view(np.uint8)
    return tensors


def rebuild(tensors: Mapping[str, Array], revive: Revive) -> Any:
    def build(node: Any) -> Any:
        if isinstance(node, list):
            return [*map(build, node)]
        if not isinstance(node, dict):
            return node
        [(kind, content)] = node.items()
        match kind:
            case "tuple":
                return tuple(map(build, content))
            case "dict":
                return {build(key): build(item) for key, item in content}
            case "int":
                return int(content, 16)
            case "float":
                return float(content)
            case "complex":
                return complex(*map(build, content))
            case "bytes":
                return base64.b64decode(content)
            case "scalar":
                return _array(tensors, content)[()]
            case "array":
                return revive(Leaf(_array(tensors, content), content["library"], content["device"]))
        raise ValueError(f"it holds a value of the unknown kind {kind!r}")

    return build(json.loads(tensors[OUTLINE].tobytes()))


def _array(tensors: Mapping[str, Array], content: Mapping[str, Any]) -> Array:
    tensor, dtype = tensors[content["name"]], content["dtype"]
    if dtype in TYPED:
        return tensor
    if dtype not in _RAW.values() and dtype not in _LONG:
        raise ValueError(f"it holds an array of the unknown type {dtype!r}")
    if dtype in _LONG and content["mantissa"] != np.finfo(dtype).nmant:
        raise CheckpointError(
            f"the array {content['name']!r} is a {dtype} of another kind of processor. "
            "Open the checkpoint on that kind, and save the array as float64."
        )
    array: Array = tensor.view(dtype).reshape(content["shape"])
    return array


def _native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


class _Writer:
    def __init__(self, what: str, adopt: Adopt) -> None:
        self.arrays: dict[str, Any] = {}
        self._what, self._adopt = what, adopt

    def node(self, value: object, keys: tuple[object, ...], is_key: bool) -> object:
        if len(keys) > MAX_DEPTH:
            raise InvalidArgument(
                f"{self._path(keys)[:60]}... is nested more than {MAX_DEPTH} deep, or in a cycle"
            )
        if value is None or isinstance(value, bool | str):
            return value
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, np.generic):
            return {"scalar": self._array(np.asarray(value), keys)}
        if isinstance(value, int):
            return value if abs(value) <= MAX_EXACT_INT else {"int": hex(value)}
        if isinstance(value, float):
            return value if math.isfinite(value) else {"float": str(float(value))}
        if isinstance(value, complex):
            return {"complex": [self.node(half, keys, is_key) for half in (value.real, value.imag)]}
        if isinstance(value, list | tuple):
            items = [self.node(item, (*keys, at), is_key) for at, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, dict):
            pairs = (((*keys, key), key, item) for key, item in value.items())
            nodes = [[self.node(k, at, True), self.node(v, at, False)] for at, k, v in pairs]
            return {"dict": nodes}
        is_numpys = isinstance(value, np.ndarray)
        leaf = Leaf(value) if is_numpys else self._adopt(value, self._path(keys))
        if leaf is None or is_key or (is_numpys and hasattr(value, "mask")):
            raise InvalidArgument(
                f"{'the key of ' * is_key}{self._path(keys)} is a {type(value).__name__}, which "
                "cannot be saved. Use dicts, lists and tuples of arrays, tensors, numbers, "
                "strings, bytes and None."
            )
        origin = {"library": leaf.library, "device": leaf.device}
        return {"array": self._array(leaf.array, keys) | origin}

    def _array(self, array: Any, keys: tuple[object, ...]) -> dict[str, object]:
        dtype = _native(array.dtype)
        if (kind := dtype.name if dtype.name in TYPED else _RAW.get(dtype)) is None:
            raise InvalidArgument(
                f"{self._path(keys)} has the dtype {dtype}, which cannot be saved. Convert it with "
                "astype() to a bool, integer, float, bfloat16 or complex type."
            )
        # A name is only for people and other tools to read.
        name = ".".join(key if isinstance(key, str) else _text(key) for key in keys) or "value"
        name = re.sub(r"[^\w.-]", "_", name[:MAX_NAME_CHARACTERS])
        if name in self.arrays or name.startswith("__"):
            name += f"#{len(self.arrays)}"
        self.arrays[name] = array
        content: dict[str, object] = {"name": name, "dtype": kind, "shape": array.shape}
        return content | ({"mantissa": int(np.finfo(dtype).nmant)} if kind in _LONG else {})

    def _path(self, keys: tuple[object, ...]) -> str:
        return self._what + "".join(f"[{_text(key)}]" for key in keys)


def _text(key: object) -> str:
    try:
        return repr(key)
    except ValueError:  # an int of thousands of digits
        return "..."
