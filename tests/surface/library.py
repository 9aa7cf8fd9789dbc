"""The reference of the public modules."""

import importlib
import inspect
import typing

from tests.surface.members import (
    SYNTAX,
    attributes,
    classes_in,
    defaults,
    hints,
    is_ours,
    methods,
    summary,
    write_parameters,
    write_type,
    write_value,
)

# Each module's pages. Those of the top one go by the packages in which its names are defined.
TOP = {
    "Collectives": (("rank", "comm", "storage", "spawning"), "collectives groups failures spawn"),
    "Training": (("training", "optim"), "training federated"),
    "Statistics": (("telemetry",), "statistics watching"),
    "Actors": (("actors", "cluster"), "actors remote"),
    "Errors": (("errors",), "failures"),
}
MODULES = {
    "actorcomm.compression": "compression",
    "actorcomm.optim": "optimizers",
    "actorcomm.torch": "training zero federated",
    "actorcomm.torch.parallel": "parallel",
    "actorcomm.torch.distributed": "torch-distributed",
    "actorcomm.ray": "ray",
    "actorcomm.testing": "testing",
}
# Exported for annotations and isinstance, so their constructors are private. So are the errors'.
MADE_FOR_THE_USER = {
    *("Communicator", "Operation", "Plan", "Step", "Round", "Stats", "Diagnosis", "CodecStats"),
    *("Ref", "Reply", "Timer", "Monitor", "Status", "DeadLetter", "Down", "Exit", "NodeDown"),
    *("NodeUp", "Axis", "Result", "Codec"),
}
ALIASES = {"Reason": 'Why an actor ended: a text such as `"normal"`, or an exception.'}
NO_DOCSTRING = "NO DOCSTRING"


def exports(module):
    found = importlib.import_module(module)
    named = {name: getattr(found, name) for name in found.__all__}
    return {name: each for name, each in named.items() if not inspect.ismodule(each)}


def sections():
    """Each one's title, pages and lines."""
    top, writer = exports("actorcomm"), _Writer()
    left = dict(top)
    for title, (packages, pages) in TOP.items():
        own = {name: left.pop(name) for name in top if _package_of(name, top[name]) in packages}
        ordered = sorted(own.items(), key=lambda item: packages.index(_package_of(*item)))
        yield f"actorcomm: {title.lower()}", pages, writer.lines(dict(ordered))
    assert not left, f"give {[*left]} a place in TOP"
    for module, pages in MODULES.items():
        yield module, pages, writer.lines(exports(module))


def _package_of(name, thing):
    return "actors" if name in ALIASES else thing.__module__.split(".")[1]


class _Writer:
    """It describes nothing twice, and follows results to the classes that are not exported."""

    def __init__(self):
        modules = ("actorcomm", *MODULES)
        self._exported = [each for module in modules for each in exports(module).values()]
        self._shown = {}  # methods and sets of options, by where they are described
        self._results = []

    def lines(self, named):
        lines, first = [], len(self._results)
        for name, each in named.items():
            if name in ALIASES:
                lines.append(f"- **`{name}`**: {ALIASES[name]}")
            elif isinstance(each, type):
                lines += self._class(each)
            else:
                lines += self._function(f"**`{self._call(name, each)}`**", name, each)
        if len(self._results) > first:
            lines += ["", "Their results also have these types, which are not exported:", ""]
        while first < len(self._results):
            lines += self._class(self._results[first])
            first += 1
        return lines

    def _function(self, head, name, function):
        return [f"- {head}: {summary(function) or NO_DOCSTRING}", *self._options(name, function)]

    def _class(self, kind):
        name, is_error = kind.__name__, issubclass(kind, BaseException)
        is_built = kind in self._exported and name not in MADE_FOR_THE_USER
        is_built = name == "Refuse" if is_error else is_built
        head = f"**`{name}({write_parameters(kind)})`**" if is_built else f"**`{name}`**"
        base = [each for each in kind.__mro__[1:] if each in self._exported][:1]
        if parents := base + [each for each in kind.__bases__ if is_error and not is_ours(each)]:
            head += f", from {_quoted(each.__name__ for each in parents)}"
        inherited = {name for each in base for name in (*attributes(each), *dir(each))}
        facts = [summary(kind) or NO_DOCSTRING]
        if kept := self._attributes(kind, inherited, is_built):
            facts.append(f"Has {', '.join(kept)}.")
        if uses := [
            SYNTAX[each] for each in SYNTAX if _defines(kind, each) and each not in inherited
        ]:
            facts.append(f"Works with {_quoted(uses)}.")
        options = self._options(name, kind) if is_built else []
        return [f"- {head}: {' '.join(facts)}", *options, *self._methods(kind, inherited)]

    def _attributes(self, kind, inherited, is_built):
        names, types = attributes(kind), hints(kind)
        given = inspect.signature(kind).parameters.keys() if is_built else set()
        given = given if given <= {*names} else set()
        own = [each for each in names if each not in inherited and each not in given]
        typed = [f"`{each}{self._typed(': ', types.get(each))}`" for each in own]
        return ["its arguments"] * bool(given) + typed

    def _methods(self, kind, inherited):
        lines, repeated = [], {}
        for name, each in methods(kind).items():
            if name in inherited:
                continue
            if (owner := self._shown.setdefault(each, kind)) is not kind:
                repeated.setdefault(owner, []).append(name)
                continue
            if isinstance(each, property):
                head = name + self._typed(": ", hints(each.fget).get("return"))
            else:
                head = self._call(name, each)
            lines.append(f"  - `{head}`: {summary(getattr(kind, name)) or NO_DOCSTRING}")
        for owner, names in repeated.items():
            lines.append(f"  - {_quoted(names)}: as on `actorcomm.{owner.__name__}`.")
        return lines

    def _call(self, name, function):
        prefix = "async " * inspect.iscoroutinefunction(function)
        prefix += "classmethod " * (
            "cls" in function.__code__.co_varnames[:1] and "." in function.__qualname__
        )
        result = hints(function).get("return")
        if inspect.isasyncgenfunction(inspect.unwrap(function)):
            prefix, [result] = "async with ", typing.get_args(result)
        return f"{prefix}{name}({write_parameters(function)}){self._typed(' -> ', result)}"

    def _typed(self, mark, hint):
        """Only a type that says what a name cannot: one of ours, or a choice of words."""
        found = classes_in(hint)
        for each in found:
            if each not in self._exported and each not in self._results:
                self._results.append(each)
        parts = (hint, *typing.get_args(hint))
        is_choice = any(typing.get_origin(each) is typing.Literal for each in parts)
        return mark + write_type(hint) if found or is_choice else ""

    def _options(self, name, function):
        if "options" not in inspect.signature(function).parameters:
            return []
        function = function.__init__ if isinstance(function, type) else function
        [kind] = typing.get_args(hints(function)["options"])
        if kind in self._shown:
            return [f"  - `options` are those of `actorcomm.{self._shown[kind]}`."]
        self._shown[kind] = name
        values = option_defaults()
        listed = ", ".join(f"{key}={write_value(values[key])}" for key in kind.__annotations__)
        return [f"  - `options` are `{listed}`."]


def option_defaults():
    from actorcomm import connect
    from actorcomm.torch import Trainer
    from actorcomm.training.options import Options

    return defaults(Options) | defaults(Trainer) | defaults(connect)


def _defines(kind, name):
    return any(name in vars(base) for base in filter(is_ours, kind.__mro__))


def _quoted(words):
    return ", ".join(f"`{word}`" for word in words)
