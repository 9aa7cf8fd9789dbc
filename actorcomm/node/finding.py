"""Finding the code that a tree file names: the class of an actor, and the command of the ranks."""

import importlib
import inspect
import os
import pkgutil
import re
import shutil
import sys
import traceback
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from actorcomm.actors import Actor, Pool, Supervisor
from actorcomm.config import ActorSpec, RanksSpec
from actorcomm.config.reader import nearest_file
from actorcomm.config.wording import at_key, brief, listing, mistake, nearest
from actorcomm.errors import describe_reason

OWN_PYTHON = ("python", "python3")

_SPLIT_IT = " In a list, each word is an item of its own."


def find_actor(spec: ActorSpec, folder: Path, *, is_template: bool = False) -> type[Actor[Any]]:
    """A pool's template may leave arguments to each request."""
    place = at_key(spec.where, "actor")
    module, _, path = spec.actor.partition(":")
    found: Any = _import(module, os.path.abspath(folder), place)
    for part in path.split("."):
        if not hasattr(found, part):
            actors = [name for name, each in inspect.getmembers_static(found) if _is_actor(each)]
            problem = f"{brief(module)}{_origin(module)} has no {brief(path)}."
            hint = nearest(part, actors) or f" Its actors are: {listing(actors)}."
            raise mistake(place, problem + hint)
        found = getattr(found, part)
    if not (isinstance(found, type) and issubclass(found, Actor)):
        raise mistake(place, f"{brief(spec.actor)} is not a class derived from actorcomm.Actor.")
    if found in (Supervisor, Pool):
        raise mistake(place, "leave this key out, and give the child children or a template.")
    if inspect.isabstract(found):
        lacking = listing(sorted(getattr(found, "__abstractmethods__", ())))
        raise mistake(place, f"{brief(spec.actor)} is abstract. It must define {lacking}.")
    _check_kwargs(spec, found, is_template)
    return found


def _is_actor(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Actor) and value is not Actor


def _origin(module: str) -> str:
    file = getattr(sys.modules.get(module), "__file__", None)
    return f" ({file})" if file else ""


def _import(module: str, folder: str, place: str) -> ModuleType:
    if sys.path[:1] != [folder]:
        sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]
        importlib.invalidate_caches()
    _check_not_hidden(module.partition(".")[0], folder, place)
    try:
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{module}.".startswith(f"{missing}."):
            problem = f"there is no module {brief(module)}, installed or in {folder}."
            raise mistake(place, problem + _nearest_module(missing, folder)) from None
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if frame.filename.startswith(folder + os.sep)]
        at = f" at {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""
        problem = f"importing {brief(module)} failed{at}: {describe_reason(error)}"
        raise mistake(place, problem) from error


def _check_not_hidden(package: str, folder: str, place: str) -> None:
    """Python would hand over the module that is already loaded, such as `queue`."""
    if package not in sys.modules or package == "__main__":
        return
    local = PathFinder.find_spec(package, [folder])
    loaded = getattr(sys.modules[package], "__file__", None) or ""
    if local and local.origin and os.path.realpath(local.origin) != os.path.realpath(loaded):
        problem = f"another module named {brief(package)}{_origin(package)} is already in use"
        raise mistake(place, f"{problem}. Rename {local.origin}.")


def _nearest_module(missing: str, folder: str) -> str:
    parent, dot, last = missing.rpartition(".")
    if last == "py" and parent:
        return ' Leave out ".py".'
    paths = getattr(sys.modules.get(parent), "__path__", []) if parent else [folder]
    return nearest(missing, [parent + dot + each.name for each in pkgutil.iter_modules(paths)])


def _check_kwargs(spec: ActorSpec, actor: type, is_template: bool) -> None:
    place = at_key(spec.where, "kwargs")
    try:
        signature = inspect.signature(actor)
    except ValueError:  # A base class written in C does not tell what it takes.
        return
    parameters = signature.parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        for key in spec.kwargs:
            if key not in names:
                problem = f"{actor.__name__} has no such argument.{nearest(key, names)}"
                raise mistake(at_key(place, key), f"{problem} It takes: {listing(names)}.")
    try:
        (signature.bind_partial if is_template else signature.bind)(**spec.kwargs)
    except TypeError as error:
        raise mistake(place, f"{actor.__name__} cannot be built from these: {error}.") from None


def find_command(spec: RanksSpec, folder: Path) -> list[str]:
    """The command to run in `folder`. A bare `python`, or a script alone, gets this Python."""
    place = at_key(spec.where, "command")
    # The file's own bytes, which an ASCII locale could not encode again.
    program, *arguments = (os.fsdecode(word.encode()) for word in spec.command)
    if program in OWN_PYTHON:
        program = sys.executable
    elif program == "-m" or (program.endswith(".py") and not _on_path(program, spec, folder)):
        program, arguments = sys.executable, [program, *arguments]
    else:
        program = _find_program(program, spec, folder, place)
    if program == sys.executable:
        _check_python_arguments(arguments, spec, folder, place)
    elif re.fullmatch(r"python[0-9.]*", os.path.basename(program)):
        _check_python_arguments(arguments, None, folder, place)
    elif os.path.basename(program) in ("sh", "bash") and arguments and arguments[0][:1] not in "-+":
        _check_script(arguments[0], folder, place)
    return [program, *arguments]


def _search_path(spec: RanksSpec, folder: Path, variable: str) -> list[str]:
    entries = spec.env.get(variable, os.environ.get(variable, "")).split(os.pathsep)
    return [str(folder / entry) for entry in entries if entry]


def _on_path(program: str, spec: RanksSpec, folder: Path) -> str | None:
    if os.sep in program or os.path.exists(folder / program):
        return None
    return shutil.which(program, path=os.pathsep.join(_search_path(spec, folder, "PATH")))


def _find_program(program: str, spec: RanksSpec, folder: Path, place: str) -> str:
    path = os.pathsep.join([*_search_path(spec, folder, "PATH"), str(folder)])
    local = folder / program
    if found := shutil.which(str(local) if os.sep in program else program, path=path):
        return found
    if os.path.isfile(local):
        raise mistake(place, f"{brief(program)} is not executable. Run chmod +x on it.")
    hint = nearest(program, OWN_PYTHON) or nearest_file(local)
    if " " in program:
        hint = _SPLIT_IT
    elif "=" in program:
        hint = " Set variables with the key env."
    raise mistake(place, f"there is no program {brief(program)}, on PATH or in {folder}.{hint}")


def _check_python_arguments(
    arguments: list[str], ours: RanksSpec | None, folder: Path, place: str
) -> None:
    """Only our own Python's modules can be looked for."""
    words = iter(arguments)
    for word in words:
        if not word.startswith("-"):
            _check_script(word, folder, place)
            return
        if word in ("-W", "-X", "--check-hash-based-pycs"):
            next(words, None)
        elif option := re.fullmatch(r"-[bBdEiIOPqsSuvx]*([cm])(.*)", word, re.S):
            if option[1] == "m" and ours is not None:
                _check_module(option[2] or next(words, ""), ours, folder, place)
            return
    raise mistake(place, 'names no script or module. Write it as "python train.py".')


def _check_script(name: str, folder: Path, place: str) -> None:
    script = folder / name
    if not os.path.isfile(script) and not os.path.isfile(script / "__main__.py"):
        hint = _SPLIT_IT if name.startswith("python") and " " in name else nearest_file(script)
        raise mistake(place, f"there is no script {brief(name)} in {folder}.{hint}")


def _check_module(module: str, spec: RanksSpec, folder: Path, place: str) -> None:
    # Only the top package is looked for, since looking deeper would run its code in the node.
    package = module.partition(".")[0]
    paths = [str(folder), *_search_path(spec, folder, "PYTHONPATH")]
    if not package or not (PathFinder.find_spec(package, paths) or _is_installed(package)):
        problem = f"there is no module {brief(module)}, installed or in {folder}."
        raise mistake(place, problem + _nearest_module(package, str(folder)))


def _is_installed(package: str) -> bool:
    return package in sys.modules or find_spec(package) is not None
