"""An actor that does as it is told and keeps a journal, and ways to wait for it."""

import asyncio
import functools
import gc
import inspect
import sys

import pytest

import actorcomm as ac

PATIENCE_S = 20  # Only a failing test waits this long.


class Journal(list):
    """What probes did, in order. `hooks["start a"]` is awaited right after that entry."""

    def __init__(self):
        super().__init__()
        self.hooks = {}

    async def note(self, entry, actor):
        self.append(entry)
        if entry in self.hooks:
            await self.hooks[entry](actor)

    def take(self):
        entries, self[:] = list(self), []
        return entries

    def child(self, name, **options):
        return ac.Child(name, Probe, kwargs={"name": name, "journal": self}, **options)

    def children(self, names):
        return [self.child(name) for name in names]


class Probe(ac.Actor):
    """Runs a message that is a function. Keeps any other, and answers with all that it kept."""

    def __init__(self, name, journal):
        self.name, self.journal, self.kept = name, journal, []

    async def on_start(self):
        await self.journal.note(f"start {self.name}", self)

    async def handle(self, message):
        if callable(message):
            return await message(self)
        self.kept.append(message)
        return list(self.kept)

    async def on_stop(self, reason):
        why = reason if isinstance(reason, str) else type(reason).__name__
        await self.journal.note(f"stop {self.name} {why}", self)


class Gate:
    """A message or a hook that holds its actor until the gate is opened."""

    def __init__(self):
        self.reached, self._opened = asyncio.Event(), asyncio.Event()

    async def __call__(self, actor):
        self.reached.set()
        await self._opened.wait()

    def open(self):
        self._opened.set()


async def crash(actor):
    raise ValueError("boom")


async def finish(actor):
    actor.stop()


async def itself(actor):
    return actor


def crash_times(count):
    left = iter(range(count))

    async def hook(actor):
        if next(left, None) is not None:
            raise ValueError("boom")

    return hook


def pool(name, children, restart="permanent", **options):
    return ac.Child(name, ac.Supervisor, kwargs={"children": children, **options}, restart=restart)


async def settle():
    """Give the loop enough turns for all that needs no timer or thread."""
    for _ in range(200):
        await asyncio.sleep(0)


async def death(call):
    with pytest.raises(ac.ActorDied) as caught:
        await call
    return caught.value


def on_both_loops(test):
    """Run an async test on plain asyncio and on uvloop. An error in a callback fails it."""

    async def watched(arguments):
        errors = []
        asyncio.get_running_loop().set_exception_handler(lambda _, error: errors.append(error))
        async with asyncio.timeout(PATIENCE_S):
            await test(**arguments)
        assert errors == []

    @functools.wraps(test)
    def wrapper(run, **arguments):
        run(watched(arguments))

    run = inspect.Parameter("run", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    wrapper.__signature__ = inspect.Signature([run, *inspect.signature(test).parameters.values()])
    return pytest.mark.parametrize("run", [asyncio.run, ac.run], ids=["asyncio", "uvloop"])(wrapper)


STRATEGIES = ["one_for_one", "one_for_all", "rest_for_one"]


async def kill(actor):
    actor.lookup(actor.name).kill()


async def leave(actor):
    sys.exit(3)


async def refuse(actor):
    raise ac.Refuse({"code": 7})


async def ignore(actor):
    raise ac.Ignore


def do(action):
    """A message that has its probe run `action(probe)`, and answer with the result."""

    async def message(actor):
        return action(actor)

    return message


def stop_with(reason):
    return do(lambda actor: actor.stop(reason))


async def after(journal, ref, message):
    """The journal of all that one message brings about."""
    journal.clear()
    ref.cast(message)
    await settle()
    return ", ".join(journal.take())


async def enter_and_leave(supervisor):
    async with supervisor:
        pass


async def begun(work):
    """A task that has got as far as it can."""
    task = asyncio.create_task(work)
    await settle()
    return task


async def refusal(request):
    with pytest.raises(ac.Refuse) as caught:
        await request
    return caught.value.reason


async def actors(top, names):
    return [await top[name].call(itself) for name in names]


def states(top, under=None):
    status = top.status()
    if under is not None:
        status = next(child for child in status.children if child.name == under)
    return {child.name: child.state for child in status.children}


def temporaries(journal, names):
    return [journal.child(name, restart="temporary") for name in names]


def template(journal, **options):
    """For a pool, whose children are each given a name."""
    return ac.Child("member", Probe, kwargs={"journal": journal}, **options)


def significant(journal, name, restart="transient", **options):
    return journal.child(name, restart=restart, significant=True, **options)


def fragile():
    """A child named "bad", which ends at its first message and can never be built again."""

    class Fragile(ac.Actor):
        async def handle(self, message):
            self.stop("broken")

    return ac.Child("bad", [Fragile()].pop)


class Thing:
    """A message that can be referred to weakly, and may have a size."""

    def __init__(self, nbytes=0):
        self.nbytes = nbytes


async def is_gone(*weak_references):
    await settle()
    if any(reference() is not None for reference in weak_references):
        gc.collect()
    return all(reference() is None for reference in weak_references)
