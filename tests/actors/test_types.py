"""A type checker knows which messages a reference takes."""

import re
import subprocess
import sys

from tests.jobs import ROOT

PROGRAM = """
from actorcomm.actors import Actor, Ref, Supervisor

class Counter(Actor[int]):
    async def handle(self, message: int) -> None:
        self.myself().cast(1)
        self.myself().cast("one")  # wrong
        self.send_after(1, "one")  # wrong

class User(Actor[str]):
    async def handle(self, message: str) -> None:
        await self.lookup("counter", Counter).call(1)
        await self.lookup("counter", Counter).call(message)  # wrong
        await self.spawn_link(Counter()).send(message)  # wrong

def outside(top: Supervisor, anything: Ref[object]) -> Ref[int]:
    counter: Ref[int] = top["counter"]
    counter.cast(None)  # wrong
    return anything
"""


def test_mypy_rejects_the_wrong_messages_and_no_others(tmp_path):
    # A copy of the actors alone, since reading numpy's types would take many seconds.
    (package := tmp_path / "actorcomm").mkdir()
    (package / "__init__.py").touch()
    for name in ("actors", "errors.py"):
        (package / name).symlink_to(ROOT / "actorcomm" / name)
    (tmp_path / "program.py").write_text(PROGRAM)
    options = ["--strict", "--follow-imports=silent", "--no-site-packages", "--cache-dir=/dev/null"]
    command = [sys.executable, "-m", "mypy", *options, "program.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    wrong = [n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")]
    assert re.findall(r"program.py:(\d+): error.*\[(.*)\]", output) == [
        (str(number), "arg-type") for number in wrong
    ]
