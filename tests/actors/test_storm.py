"""Seeded storms of everything at once, after which the promises must still hold."""

import asyncio
import contextlib
import itertools
import random

import pytest

import actorcomm as ac
from tests.actors.probes import (
    STRATEGIES,
    do,
    finish,
    pool,
    settle,
    states,
)

NAMES = ["a", "b", "p/c", "p/d", "p/e"]


class Ledger:
    def __init__(self):
        self.sent, self.handled, self.buried, self.monitors = [], {}, [], []


class Buffeted(ac.Actor):
    """A number is mail, and a function is run."""

    def __init__(self, ledger, name):
        self.ledger, self.name, self.downs = ledger, name, []
        self.trap_exits = name in ("a", "p/d")

    async def on_start(self):
        await asyncio.sleep(0)

    async def handle(self, message):
        if isinstance(message, ac.Down):
            self.downs.append(message.monitor)
        elif isinstance(message, ac.DeadLetter):
            self.ledger.buried.append(message.message)
        elif isinstance(message, int):
            self.ledger.handled.setdefault(self.name, []).append(message)
            await asyncio.sleep(0)
        elif callable(message):
            with contextlib.suppress(ac.ActorDied, ac.CallCycle, ac.CallTimeout):
                await message(self)
        return message


def tree(ledger, chance):
    def child(path, **options):
        kwargs = {"ledger": ledger, "name": path}
        return ac.Child(path.rpartition("/")[2], Buffeted, kwargs=kwargs, **options)

    def level(children):
        return {"children": children, "strategy": chance.choice(STRATEGIES), "max_restarts": 10**6}

    a, b, *rest = (
        child(name, backoff=chance.choice([0, 0, 0.5]), max_backoff=1, mailbox=4, shutdown=1)
        for name in NAMES
    )
    storm = pool("storm", **level([a, b, pool("p", **level(rest))]))
    return ac.Supervisor([child("post"), storm], dead_letters="post")


@pytest.mark.parametrize("seed", range(12))
async def test_a_storm(clock, monkeypatch, seed):
    chance, ledger, tasks, numbers = random.Random(seed), Ledger(), [], itertools.count()
    monkeypatch.setattr(random, "random", chance.random)
    errors, before = [], asyncio.all_tasks()
    asyncio.get_running_loop().set_exception_handler(lambda _, error: errors.append(error))

    async def mail(ref):
        number = next(numbers)
        try:
            ref.cast(number)
        except ac.MailboxFull:
            await ref.send(number, timeout=1)
        ledger.sent.append(number)

    async def ask(ref):
        question = object()
        assert await ref.call(question, timeout=chance.choice([0.1, None])) is question

    async def watch(ref):
        if ref.find() is not None:
            ledger.monitors.append((post.monitor(ref), ref.find()))

    async def bounce(ref):
        name = ref.name
        await top.terminate_child(name)
        await top.restart_child(name)

    def pick():
        return top[f"storm/{chance.choice(NAMES)}"]

    async def kill_it(ref):
        (top["storm/p"] if chance.random() < 0.2 else ref).kill()

    actions = [mail] * 9 + [ask] * 3 + [watch, bounce, kill_it]
    actions += [
        lambda ref: ref.send(finish),
        lambda ref: ref.send(do(lambda actor: actor.link(pick()))),
        lambda ref: ref.send(do(lambda actor: actor.unlink(pick()))),
        lambda ref: ref.send(do(lambda actor: actor.spawn_link(ac.Actor()))),
        lambda ref: ref.send(lambda _: ask(pick())),
    ]
    async with tree(ledger, chance) as top:
        post = top["post"].find().actor
        for _ in range(600):
            tasks.append(asyncio.create_task(chance.choice(actions)(pick())))
            clock.now += chance.choice([0, 0.2])
            for _ in range(chance.choice([0, 0, 1, 2, 9])):
                await asyncio.sleep(0)
        for _ in range(30):
            await clock.advance(1)
        assert all(task.done() for task in tasks)
        expected = (type(None), ac.ActorDied, ac.CallTimeout, ac.Refuse, ac.StartFailed)
        assert [t for t in tasks if not isinstance(t.exception(), expected)] == []
        assert {*states(top, "storm").values()} <= {"running", "stopped"}
        ended = [monitor for monitor, cell in ledger.monitors if cell.reason is not None]
        assert sorted(post.downs, key=id) == sorted(ended, key=id)
    await settle()
    handled = [number for numbers in ledger.handled.values() for number in numbers]
    buried = [message for message in ledger.buried if isinstance(message, int)]
    assert sorted(handled + buried) == sorted(ledger.sent)
    assert all(numbers == sorted(numbers) for numbers in ledger.handled.values())
    assert (errors, asyncio.all_tasks()) == ([], before)
    assert handled
