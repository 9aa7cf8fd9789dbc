"""A trainer on a mesh: each rank holds a part of the model, and so do its data-parallel peers."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from actorcomm.errors import InvalidArgument
from actorcomm.rank.communicator import Communicator
from actorcomm.torch.parallel.mesh import Mesh
from actorcomm.torch.parallel.placement import placement_of
from actorcomm.torch.parallel.reducing import Circle, MeshPass
from actorcomm.torch.parallel.whole import assemble, describe_part
from actorcomm.torch.parameters import Views
from actorcomm.torch.replica import ModuleReplica
from actorcomm.training.gradients import GradientSum
from actorcomm.training.options import Options
from actorcomm.training.recovery import gather_named
from actorcomm.training.script import Waits
from actorcomm.training.sharded.pieces import Piece, Store, copy_to_host
from actorcomm.training.sharded.scheme import Pass, Scheme
from actorcomm.training.sharded.transfers import Holding, Stock


class MeshScheme(Scheme):
    """A piece is a whole parameter of this rank's, and one more holds all else of its module.

    Ranks that have the same parameter give it the same key, whatever they call it.
    """

    is_local = may_back_off = False

    def __init__(self, mesh: Mesh, replica: ModuleReplica, options: Options) -> None:
        self._comm, self._mesh, self._replica, self._options = mesh._comm, mesh, replica, options
        self.learner = replica.learner
        self.speaks = not (mesh.pipeline.index or mesh.tensor.index)
        self._names = {self._key(name, each): name for name, each in replica.params.tensors.items()}
        # Its optimizer's settings fit only the same parameters, which another split would change.
        digest = hashlib.sha256("\n".join(self._names).encode()).hexdigest()[:8]
        self._rest_key = f"the module at place {self._comm.rank % mesh._width}, #{digest}"
        self._wants: Holding = dict.fromkeys([*self._names, self._rest_key], ((0, 1),))
        self._is_draft, self._is_blank = True, False
        self._arrived: dict[str, Piece] = {}
        self._settings: Any = None  # that have arrived, until the script has caught up
        self._counted: set[str] = set()  # the keys for which this rank is the first holder
        self._groups: dict[bool, Communicator] = {}  # by whether they are for experts
        self._sums: tuple[object, dict[bool, GradientSum]] = None, {}
        _check(mesh, replica)

    def teams(self) -> Sequence[int]:
        members, width = set(self._comm.members), self._mesh._width
        firsts = (rank for rank in self._comm.members if rank % width == 0)
        return [first for first in firsts if members.issuperset(range(first, first + width))]

    @property
    def team(self) -> int:
        return self._mesh.replica * self._mesh._width

    def new_pass(self, loss_scale: float) -> Pass:
        replica, trained = self._replica, self._replica.trained()
        assert isinstance(trained, Views)
        if self._sums[0] is not trained:
            kinds: dict[bool, dict[str, Any]] = {False: {}, True: {}}
            for name, each in trained.tensors.items():
                kinds[placement_of(each).is_experts][name] = each
            empty = self._comm.shared_empty
            self._sums = trained, {k: GradientSum(Views(kinds[k]), empty, False) for k in kinds}
        circles = [Circle(self._groups[kind], sums) for kind, sums in self._sums[1].items()]
        counted = {self._names[key] for key in self._counted if key in self._names}
        size = self._options.bucket_bytes
        return MeshPass(self._mesh, replica.buffers, circles, counted, size, loss_scale)

    def lay_out(self, leavers: Collection[int]) -> Holding:
        return self._wants

    def stock(self, is_at_start: bool) -> tuple[Store, Collection[str]]:
        self._arrived = {}
        if self._is_blank or (self._is_draft and not is_at_start):
            return {}, ()
        store = self._store()
        return store, store.keys() if self._is_draft else ()

    def take(self, key: str, fragments: list[Piece]) -> None:
        """All are loaded together, so that a loss on the way leaves no mixture."""
        self._arrived.update((key, piece) for piece in fragments)
        if len(self._arrived) == len(self._wants):
            self._load()

    def forget(self) -> None:
        self._is_blank, self._arrived = True, {}

    def settle(self, stocks: Sequence[Stock]) -> Waits[None]:
        comm, mesh = self._comm, self._mesh
        earlier = {key for stock in stocks[: comm.index] for key in stock.wants}
        self._counted = self._wants.keys() - earlier
        places = {rank % mesh._width for rank in mesh.expert.ranks}
        sharing = tuple(rank for rank in comm.members if rank % mesh._width in places)
        wanted = {False: sharing, True: mesh.data_ranks}
        if wanted != {kind: group._channel.group.ranks for kind, group in self._groups.items()}:
            for group in self._groups.values():
                group.close()
            self._groups = {kind: comm.group(ranks) for kind, ranks in wanted.items()}
        yield from ()

    def primary(self) -> Store | None:
        if len({rank % self._mesh._width for rank in self._comm.members}) < self._mesh._width:
            return None
        return {key: pieces for key, pieces in self._store().items() if key in self._counted}

    def whole_state(self) -> Waits[Mapping[str, Any]]:
        gives = self.team == self.teams()[0]
        own = describe_part(self._replica.module, self._mesh) if gives else {}
        return assemble((yield from gather_named(self._comm._channel, own, "model_state()")))

    def export_common(self) -> dict[str, Any]:
        layout = {
            "the mesh": repr(self._mesh),
            "the optimizer": type(self._replica.optimizer).__name__,
        }
        learner: dict[str, Any] = {"params": {}, "moments": {}, "settings": {}}
        return {"learner": learner, "rest": None, "layout": layout}

    def import_for(self, state: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """Its own settings once more, since the script has run on since they arrived."""
        if state["settings"] is None or self._settings is None:
            return None
        settings, self._settings = self._settings, None
        return self.learner.export() | {"params": {}, "settings": settings}

    def _key(self, name: str, parameter: Any) -> str:
        placement, axis = placement_of(parameter), self._mesh.tensor
        shard = "" if placement.cut is None else f", shard {axis.index} of {axis.size}"
        return f"{placement.tied_to or name} {tuple(parameter.shape)}{shard}"

    def _store(self) -> Store:
        state = self.learner.export()
        params, moments = state["params"], state["moments"]
        store = {k: [Piece(0, 1, params[n], moments.get(n, {}))] for k, n in self._names.items()}
        rest = {"settings": state["settings"], "rest": self._replica.export_rest()}
        return store | {self._rest_key: [Piece(0, 1, None, rest)]}

    def _load(self) -> None:
        arrived, self._arrived = self._arrived, {}
        rest = arrived.pop(self._rest_key).moments
        self._settings = copy_to_host(rest["settings"])
        self._replica.load_rest(rest["rest"])
        params = {self._names[key]: piece.weights for key, piece in arrived.items()}
        moments = {
            self._names[key]: piece.moments for key, piece in arrived.items() if piece.moments
        }
        self._load_learner({"params": params, "moments": moments, "settings": self._settings})
        self._is_draft = self._is_blank = False


def _check(mesh: Mesh, replica: ModuleReplica) -> None:
    if mesh.pipeline.size > 1 and mesh.expert.size > 1:
        raise InvalidArgument(
            "a trainer cannot combine pipeline with expert parallelism: a pipeline runs backward "
            "before the weights of the ranks' losses are known. Use tensor parallelism with either."
        )
    for name in replica.buffers.names:
        owner = replica.module.get_submodule(name.rpartition(".")[0])
        if any(placement_of(each).is_experts for each in owner.parameters(recurse=False)):
            raise InvalidArgument(
                f"the buffer {name} lies in an expert, where a trainer cannot keep it. Register it "
                "with persistent=False, or use LayerNorm in place of BatchNorm."
            )
