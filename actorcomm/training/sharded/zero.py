"""ZeRO: each rank holds the optimizer's state for a shard of the parameters, and updates those.

Stage 2 also frees each gradient as soon as it is reduced, and stage 3 keeps only the shards.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

from actorcomm.arrays import sides
from actorcomm.arrays.dtypes import Array, by_name, working_float
from actorcomm.rank.communicator import Communicator
from actorcomm.training.gradients import in_buckets
from actorcomm.training.memory import Churn
from actorcomm.training.options import Options
from actorcomm.training.replica import Context, Replica
from actorcomm.training.script import Waits, outcome
from actorcomm.training.sharded import units
from actorcomm.training.sharded.pieces import Piece, Store, pieces_of
from actorcomm.training.sharded.rounds import Rounds
from actorcomm.training.sharded.scattering import Scattering
from actorcomm.training.sharded.scheme import Pass, Scheme
from actorcomm.training.sharded.shards import Elementwise, Shards
from actorcomm.training.sharded.transfers import Bounds, Holding, Stock
from actorcomm.training.sharded.vaults import open_vault
from actorcomm.training.streams import alone_on_the_gpu

WIRE_TYPES = {"fp16": "float16", "bf16": "bfloat16"}


class Layers(Protocol):
    """At stage 3, what lends the model its parameters."""

    names: Sequence[Sequence[str]]  # of the parameters that are gathered together
    first_values: Callable[[], Iterable[tuple[str, Array]]] | None  # if the model has none

    def hollow(self, names: Iterable[str]) -> None:
        """Free these parameters' own memory."""

    def lending(self, attempt: Scattering) -> Context: ...

    def named_state(self, params: Mapping[str, Array]) -> Mapping[str, Any]: ...


class Zero(Scheme):
    learner: Shards

    def __init__(
        self,
        comm: Communicator,
        replica: Replica,
        inner: Elementwise,
        options: Options,
        layers: Layers | None = None,
    ) -> None:
        self._comm, self._replica, self._options, self._layers = comm, replica, options, layers
        self.is_local = layers is None
        self._forms = {name: (each.size, each.dtype) for name, each in replica.params.items()}
        vault = open_vault(options.offload, replica.on_gpu, comm._tree.holdings)
        churn = Churn(options.zero_stage, vault.on_gpu)
        self.learner = Shards(inner, vault, replica.params if layers is None else None, churn)
        self._drafts: set[str] = set()
        if layers is None or layers.first_values is None:
            self.learner.store = pieces_of(inner.export())
            self._drafts = set(self.learner.store)
        self._wants: dict[str, list[Bounds]] = {}
        self._rounds: Rounds | None = None

    def begin(self, load: Callable[[Mapping[str, Any]], None]) -> None:
        load({"settings": None})  # The optimizer's own state has gone into the drafts.

    def teams(self) -> Sequence[int]:
        return self._comm.members

    @property
    def team(self) -> int:
        return self._comm.rank

    def new_pass(self, loss_scale: float) -> Pass:
        assert self._rounds is not None
        lending = None if self._layers is None else self._layers.lending
        stage = self._options.zero_stage
        return Scattering(self._comm, self._replica, self._rounds, stage, lending)

    def shape(self) -> object:
        return self._replica.frozen()

    def lay_out(self, leavers: Collection[int]) -> Holding:
        comm, options, forms = self._comm, self._options, self._forms
        order = {n: forms[n][0] * forms[n][1].itemsize for n in self._replica.gradient_order()}
        groups = self._layers.names if self._layers else in_buckets(order, options.bucket_bytes)
        frozen = self._replica.frozen()
        cut = [unit for names in groups for unit in units.units_of(names, forms, frozen)]
        nodes = comm._engine.standing.nodes
        stayers = {rank: nodes[rank] for rank in comm.members if rank not in leavers} or {**nodes}
        slots = units.choose_holders(stayers, options.replicas)
        wire = None if options.codec is None else by_name(WIRE_TYPES[str(options.codec)])
        self._rounds = Rounds(comm._channel, cut, slots, self.learner, self._replica.on_gpu, wire)
        if options.pool_bytes is None:
            largest = max(unit.size * working_float(unit.dtype).itemsize for unit in cut)
            comm._engine.pool.limit_to(largest)  # To keep every buffer would undo the sharding.
        self._wants = {}
        for unit in cut:
            for slot in (slot for slot, holders in enumerate(slots) if comm.rank in holders):
                for name, start, stop, _ in unit.parts(unit.shard(slot, len(slots))):
                    self._wants.setdefault(name, []).append((start, stop))
        return self._wants

    def stock(self, is_at_start: bool) -> tuple[Store, Collection[str]]:
        layers = self._layers
        if not is_at_start:
            for name in list(self._drafts):
                self._drop(name)
        elif layers is not None and layers.first_values is not None:  # alike on all ranks
            for name, values in layers.first_values():
                whole = Piece(0, values.size, values, {})
                self.take(name, [whole.cut(*bounds) for bounds in self._wants.get(name, ())])
        return self.learner.store, self._drafts

    def take(self, key: str, fragments: list[Piece]) -> None:
        if fragments or key not in self._wants:
            self._drop(key)
        if fragments:
            self.learner.put(key, self._wants[key], fragments)

    def forget(self) -> None:
        for name in list(self.learner.store):
            self._drop(name)

    def settle(self, stocks: Sequence[Stock]) -> Waits[None]:
        assert self._rounds is not None
        yield from self._refresh(range(len(self._rounds.units)) if self.is_local else ())

    def publish(self) -> Waits[None]:
        assert self._rounds is not None
        trained, cut = self._replica.trained().keys(), self._rounds.units
        numbers = [at for at, unit in enumerate(cut) if not trained.isdisjoint(unit.stretches)]
        yield from self._refresh(numbers if self.is_local else ())

    def memory(self) -> Mapping[str, object]:
        pieces = [piece for each in self.learner.store.values() for piece in each]
        weights = self._replica.params if self.is_local else [each.weights for each in pieces]
        return {"parameters": weights, "optimizer": [each.moments for each in pieces]}

    def primary(self) -> Store | None:
        assert self._rounds is not None
        rounds, own = self._rounds, Store()
        for number, unit in enumerate(rounds.units):
            for name, start, _, _ in unit.parts(rounds.shard(number, rounds.own_slot)):
                own[name] = [self.learner.piece(name, start)]
        return own

    def whole_state(self) -> Waits[Mapping[str, Any]]:
        assert self._rounds is not None
        assert self._layers is not None
        params = {}
        for number, unit in enumerate(self._rounds.units):
            served = yield from outcome(self._rounds.start({}, wanted=[number]))
            flat = sides.convert(served.gathered[number], gpu=False)
            params.update({name: flat[stretch] for name, stretch in unit.stretches.items()})
        return self._layers.named_state(params)

    def export_common(self) -> dict[str, Any]:
        replica = self._replica
        common = {"rest": replica.export_rest(), "layout": replica.layout()}
        return {"learner": self.learner.export(), **common}

    def import_for(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        return state

    def _drop(self, name: str) -> None:
        self.learner.store.pop(name, None)
        if name in self._drafts and self._layers is not None:
            self._layers.hollow([name])
        self._drafts.discard(name)

    def _refresh(self, numbers: Sequence[int]) -> Waits[None]:
        """Give the model every shard's weights. One unit travels while the last is put in place."""
        assert self._rounds is not None
        rounds, params = self._rounds, self._replica.params
        asked = (rounds.start({}, wanted=[number]) for number in numbers)
        following = next(asked, None)
        for number in numbers:
            assert following is not None
            flat = (yield from outcome(following)).gathered[number]
            following = next(asked, None)
            with alone_on_the_gpu():
                for name, stretch in rounds.units[number].stretches.items():
                    weights = params[name]
                    sides.copy(weights, flat[stretch].reshape(weights.shape))
