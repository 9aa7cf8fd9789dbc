"""Chooses how a Trainer spreads its model over the ranks."""

from typing import Any

from actorcomm.errors import InvalidArgument
from actorcomm.rank.communicator import Communicator
from actorcomm.torch.first_values import FirstValues
from actorcomm.torch.layers import GatheredLayers
from actorcomm.torch.learner import TorchLearner
from actorcomm.torch.parallel import MixtureOfExperts, Pipeline
from actorcomm.torch.parallel.mesh import check_mesh
from actorcomm.torch.parallel.placement import Placement, placement_of
from actorcomm.torch.parallel.scheme import MeshScheme
from actorcomm.torch.replica import ModuleReplica
from actorcomm.training.options import Options
from actorcomm.training.sharded.scheme import Scheme
from actorcomm.training.sharded.zero import Zero


def give_values(comm: Communicator, model: Any, init: Any, options: Options) -> FirstValues | None:
    """To a model on the meta device. At stage 3 that is left to what it returns."""
    are_meta = [each.is_meta for each in getattr(model, "parameters", tuple)()]
    if not any(are_meta) and init is None:
        return None
    if not (are_meta and all(are_meta)):
        raise InvalidArgument(
            "init is for a model whose parameters are all on the meta device, and none may be "
            "there otherwise; build it under `with torch.device('meta'):`"
        )
    values = FirstValues(model, init, options.seed, comm.device)
    if options.zero_stage == 3:
        return values
    values.make_whole()
    return None


def choose_scheme(
    comm: Communicator,
    replica: ModuleReplica,
    options: Options,
    mesh: Any,
    first_values: FirstValues | None,
) -> Scheme | None:
    params = replica.params.tensors
    if mesh is not None:
        if options.zero_stage:
            raise InvalidArgument("a mesh cannot go with zero_stage; leave one of them out")
        options.check_sharded("a mesh")
        return MeshScheme(check_mesh(mesh), replica, options)
    is_staged = any(
        isinstance(each, Pipeline | MixtureOfExperts) for each in replica.module.modules()
    )
    if is_staged or any(placement_of(each) != Placement() for each in params.values()):
        raise InvalidArgument("this model is spread over a mesh, so pass that as mesh= too")
    if not options.zero_stage:
        return None
    if isinstance(replica.learner, TorchLearner):
        replica.learner.check_elementwise()
    if complex_ones := [name for name, each in params.items() if each.is_complex()]:
        raise InvalidArgument(
            f"ZeRO cannot shard the complex parameter {complex_ones[0]}; keep it as pairs of "
            "reals, and use torch.view_as_complex() in forward"
        )
    is_lent = options.zero_stage == 3
    layers = GatheredLayers(replica.module, params, first_values) if is_lent else None
    return Zero(comm, replica, replica.learner, options, layers)
