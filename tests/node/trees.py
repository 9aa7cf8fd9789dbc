"""Starts nodes from tree files, and operates them."""

import json
import secrets
import shutil
from pathlib import Path

import pytest

import actorcomm as ac
from actorcomm.cli.reaching import ask, find_one_node
from tests.jobs import until


@pytest.fixture
def site(jobs, monkeypatch):
    """With a secret of its own, so that its commands find no other test's nodes."""
    monkeypatch.setenv("ACTORCOMM_SECRET", secrets.token_hex(32))
    return Site(jobs)


def actor(name, table="supervisor", **keys):
    kwargs = {"title": name} | keys.pop("kwargs", {})
    inline = ", ".join(f"{key} = {json.dumps(value)}" for key, value in kwargs.items())
    return child(table, name=name, actor="tenant:Worker", **keys) + f"kwargs = {{ {inline} }}\n"


def ranks(count, *arguments, table="supervisor", **keys):
    command = ["python", "tenant.py", *map(str, arguments)]
    return child(table, name="trainers", ranks=count, command=command, **keys)


def child(table, **keys):
    return section(f"[{table}.children]", **keys)


def section(title, /, **keys):
    return f"[{title}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


class Site:
    """Nodes run in another folder than that of their files."""

    def __init__(self, jobs):
        self.jobs, self.job = jobs, jobs._new_job()
        self.folder = self.job.folder / "site"
        self.folder.mkdir()
        shutil.copy(Path(__file__).with_name("tenant.py"), self.folder)

    def start(self, *parts):
        file = self.folder / f"tree-{len(self.job.nodes)}.toml"
        file.write_text("".join(parts))
        return self.job.command("node", file)

    def command(self, *arguments, code=0):
        process = self.job.command(*arguments)
        assert process.exit_code() == code, process.output
        return process.output

    def ask(self, verb, path="", node=None, timeout=60.0):
        """As the commands do, without the start of a process."""

        async def request():
            return await ask(await find_one_node(node), verb, path, timeout)

        return ac.run(request())

    def entry(self, path, node=None):
        """From the node's status. Empty if it is not there."""
        entry = self.ask("status", node=node)["tree"]
        for name in path.split("/"):
            below = [*(entry.get("tree") or entry).get("children", ()), *entry.get("ranks", ())]
            entry = next((e for e in below if str(e.get("name", e.get("rank"))) == name), {})
        return entry

    def await_entry(self, path, node=None, **wanted):
        until(lambda: wanted.items() <= self.entry(path, node).items(), f"{path} to be {wanted}")

    def call(self, path, message, node=None, *, cast=False):
        async def send():
            async with ac.attach(str(await find_one_node(node))) as attached:
                if not cast:
                    return await attached[path].call(message, timeout=60)
                attached[path].cast(message)
                # A call that follows it on the same connection shows that it has arrived.
                return await attached["#admin"].call({"verb": "status"}, timeout=60)

        return ac.run(send())
