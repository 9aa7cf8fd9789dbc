"""What a user can reach on a class, and how a signature or a type is written."""

import ast
import dataclasses
import inspect
import textwrap
import types
import typing
from collections.abc import Coroutine
from functools import cache

SYNTAX = {
    "__await__": "await",
    "__iter__": "for",
    "__aiter__": "async for",
    "__enter__": "with",
    "__aenter__": "async with",
    "__getitem__": "[]",
    "__contains__": "in",
    "__add__": "+",
    "__sub__": "-",
    "__call__": "()",
}


def is_ours(kind):
    return isinstance(kind, type) and kind.__module__.startswith("actorcomm.")


def summary(thing):
    """The first paragraph of its docstring, or "" if it has none or only a generated one."""
    text = (thing.__doc__ if isinstance(thing, type) else inspect.getdoc(thing)) or ""
    is_generated = isinstance(thing, type) and text.startswith(f"{thing.__name__}(")
    return "" if is_generated else " ".join(text.split("\n\n")[0].split())


def methods(kind):
    """By name, with properties. Left out are those that only fill in torch's or asyncio's."""
    found = {}
    for base in filter(is_ours, reversed(kind.__mro__)):
        for name, each in vars(base).items():
            each = each.__func__ if isinstance(each, classmethod | staticmethod) else each
            if name[0] != "_" and (inspect.isfunction(each) or isinstance(each, property)):
                found[name] = each
    foreign = {name for base in kind.__mro__ if not is_ours(base) for name in vars(base)}
    foreign |= {*vars(Coroutine)} if issubclass(kind, Coroutine) else set()
    return {name: each for name, each in found.items() if each.__doc__ or name not in foreign}


def attributes(kind):
    """Those that its body declares, and those that its methods set."""
    names = [name for base in filter(is_ours, reversed(kind.__mro__)) for name in _stored(base)]
    foreign = {name for base in kind.__mro__ if not is_ours(base) for name in hints(base)}
    hidden = foreign | methods(kind).keys()
    return [name for name in dict.fromkeys(names) if name[0] != "_" and name not in hidden]


@cache
def _stored(kind):
    if kind.__module__.endswith("._native"):
        return sorted(name for name, each in vars(kind).items() if inspect.ismemberdescriptor(each))
    [body] = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    declared = [
        node.id
        for line in body.body
        if isinstance(line, ast.Assign | ast.AnnAssign)
        for node in ast.walk(line)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    ]
    stores = (node for node in ast.walk(body) if isinstance(node, ast.Attribute))
    set_later = [
        node.attr
        for node in stores
        if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    ]
    return [*declared, *sorted(set_later)]


def hints(thing):
    """A name that is imported only for type checkers is one of the package's own."""
    import actorcomm

    if isinstance(thing, type) and not is_ours(thing):
        return inspect.get_annotations(thing)
    known = {name: getattr(actorcomm, name) for name in actorcomm.__all__}
    parts = reversed(thing.__mro__) if isinstance(thing, type) else [inspect.unwrap(thing)]
    return {
        name: eval(hint, known | vars(inspect.getmodule(part))) if isinstance(hint, str) else hint
        for part in parts
        for name, hint in inspect.get_annotations(part).items()
        if name[0] != "_"
    }


def classes_in(hint):
    kind = typing.get_origin(hint) or hint
    own = [kind] if is_ours(kind) else []
    return own + [each for argument in typing.get_args(hint) for each in classes_in(argument)]


def write_type(hint):
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return " | ".join(map(write_type, arguments))
    if origin is typing.Literal:
        return " | ".join(map(write_value, arguments))
    if arguments:
        return f"{origin.__name__}[{', '.join(map(write_type, arguments))}]"
    return {None: "None", types.NoneType: "None", ...: "..."}.get(hint) or hint.__name__


def write_value(value):
    if isinstance(value, type):
        return f"{value.__module__}.{value.__name__}"
    return repr(value).replace("'", '"')


def defaults(thing):
    made = {}
    if dataclasses.is_dataclass(thing):
        factories = {field.name: field.default_factory for field in dataclasses.fields(thing)}
        made = {name: make() for name, make in factories.items() if callable(make)}
    parameters = inspect.signature(thing).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty} | made


def write_parameters(thing):
    words, values = [], defaults(thing)
    parameters = [*inspect.signature(thing).parameters.values()]
    for each, following in zip(parameters, [*parameters[1:], None], strict=False):
        if each.kind is each.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = f"={write_value(values[each.name])}" if each.name in values else ""
        words.append(f"{stars}{each.name}{default}")
        if each.kind is each.POSITIONAL_ONLY and getattr(following, "kind", None) is not each.kind:
            words.append("/")
    return ", ".join(word for word in words if word not in ("self", "cls"))
