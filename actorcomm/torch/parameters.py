"""A module's parameters by name, and as the arrays that the engine works on."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.layout import as_array
from actorcomm.errors import InvalidArgument

Tensors = Mapping[str, Any]


class Views(Mapping[str, Array]):
    """Each is made when it is asked for, since a parameter's `data` can be replaced."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors

    def __getitem__(self, name: str) -> Array:
        return view_of(self.tensors[name], name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)


def as_real(tensor: Any) -> Any:
    """Optimizers and sums take a complex number for two real ones."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def view_of(tensor: Any, name: str) -> Array:
    if tensor.dtype is torch.float32 and tensor.is_cpu:  # This runs for every gradient.
        array: Array = tensor.numpy(force=True)
        return array
    return as_array(as_real(tensor.detach()), name)


def on_torchs_stream(device: Any) -> contextlib.AbstractContextManager[None]:
    """Meanwhile, CuPy queues its work where torch does."""
    gpu = this_rank.require()
    return gpu.on(gpu.cupy.cuda.Stream.from_external(torch.cuda.current_stream(device)))


def check_model(model: Any) -> Any:
    """Returns the module whose names count, which for a compiled one is the original."""
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgument(f"model must be a torch.nn.Module; got {type(model).__name__}")
    module = getattr(model, "_orig_mod", model)
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        raise InvalidArgument(
            f"the trainer takes the place of {type(module).__name__}; pass the plain module"
        )
    for name, each in module.named_parameters():
        if torch.nn.parameter.is_lazy(each) or each.is_meta:
            raise InvalidArgument(
                f"the parameter {name} has no values yet. Run one batch through a lazy module "
                "before making the trainer."
            )
    for name, each in module.named_modules():
        if getattr(each, "max_norm", None) is not None and hasattr(each, "num_embeddings"):
            raise InvalidArgument(
                f"max_norm has {name} change its weights in forward, where each rank sees other "
                "rows. Leave it out, and call renorm_() on the weights after each step."
            )
    if next(module.parameters(), None) is None:
        raise InvalidArgument("model has no parameters")
    return module


def name_all(module: Any, optimizer: Any) -> dict[str, Any]:
    """A tied parameter has its first name. One outside the model is named by its place."""
    named = dict(module.named_parameters())
    known = {*map(id, named.values())}
    for number, group in enumerate(getattr(optimizer, "param_groups", ())):
        for place, each in enumerate(group["params"]):
            if id(each) not in known:
                named[f"param_groups[{number}][{place}]"] = each
    if outside := len(named) - len(known):
        given = sum(len(group["params"]) for group in optimizer.param_groups)
        if given == outside:
            raise InvalidArgument(
                "the optimizer has none of the model's parameters; make it from model.parameters()"
            )
    return named


def device_of(trained: Tensors) -> Any:
    devices = {each.device: name for name, each in trained.items()}
    if len(devices) > 1:
        places = " and ".join(f"{name} on {device}" for device, name in devices.items())
        raise InvalidArgument(
            f"a rank's trained parameters must be on one device, but there are {places}. "
            "Use model.to(comm.device) before making the optimizer."
        )
    return next(iter(devices))
