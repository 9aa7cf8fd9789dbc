"""A subclass may use any ordinary private name."""

import actorcomm as ac
from tests.actors.probes import crash, death, do, on_both_loops


@on_both_loops
async def test_the_base_class_claims_no_ordinary_private_name():
    class Own(ac.Actor):
        def __init__(self):
            self._running = self._remote = self._scopes = self._keeper = False

        async def on_start(self):
            self._cell = None

        async def handle(self, message):
            return await message(self)

        def _on_exit(self, exit):
            raise AssertionError("the runtime called a private method")

    async with ac.Supervisor([ac.Child("a", Own)]) as top:
        await top["a"].call(do(lambda actor: actor.checkpoint(7)))
        await death(top["a"].call(crash))
        assert await top["a"].call(do(lambda actor: (actor.restore(), actor.lookup("a")))) == (
            7,
            top["a"],
        )
        ours = vars(top["a"].find().actor).keys() - {"_cell", *vars(Own())}
    private = {name for name in (*vars(ac.Actor), *ours) if name[0] == "_" and name[-2:] != "__"}
    assert {name[:4] for name in private} == {"_ac_"}
