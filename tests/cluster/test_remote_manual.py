"""What docs/remote.md shows and says of messages. Its example needs a node."""

import re

import numpy as np
import pytest

import actorcomm as ac
from tests.cluster.nodes import ROOT, SECRET


async def test_the_example(site, monkeypatch, capsys):
    class Counter(ac.Actor):
        count = 0

        async def handle(self, message):
            self.count += message.amount
            return self.count

    monkeypatch.setenv("ACTORCOMM_SECRET", SECRET)
    lab = await site.node("lab-1")
    await lab.top.start_child(ac.Child("counter", Counter))
    (code,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/remote.md").read_text(), re.S)
    exec(code.replace("lab-1:29500", str(lab.address)), example := {"__name__": __name__})
    client = await (await site.node("lab-2", lab)).top.start_child(
        ac.Child("client", example["Client"])
    )
    assert await client.call("go") == 2
    await example["main"]()
    assert capsys.readouterr().out == "lab-1 3\n"


async def test_a_bytearray_arrives_as_an_array_and_some_arrays_are_refused(site):
    far = (await site.attach(await site.node("b")))["x"]
    np.testing.assert_array_equal(await far.call(bytearray(b"ab")), np.uint8([97, 98]), strict=True)
    for array in np.array(["a"]), np.zeros(1, "M8[s]"), np.zeros(1, "i4,f4"), np.ma.array([1]):
        with pytest.raises(ac.InvalidArgument):
            await far.call(array)
