"""A sequence of layers, of which each rank of the pipeline axis holds a stretch."""

import contextlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from actorcomm.errors import InvalidArgument, require_choice, require_count, require_number
from actorcomm.torch.parallel.building import Builder, by_name
from actorcomm.torch.parallel.mesh import Mesh, check_mesh
from actorcomm.torch.parallel.nests import mapped, refilled, tensors_in
from actorcomm.torch.parallel.passes import Pass
from actorcomm.torch.parallel.peers import Peers
from actorcomm.torch.parallel.placement import mark_absent
from actorcomm.torch.parallel.relay import Relay, Void
from actorcomm.torch.parallel.schedules import SCHEDULES, turns
from actorcomm.torch.parallel.shares import check_sizes, even_sizes
from actorcomm.torch.parallel.stages import balance_stages, tie_weights


class _Options(NamedTuple):
    """Kept together, or a loss that is a module would count as a layer."""

    loss: Callable[[Any, Any], Any]
    weight: Callable[[Any], Any] | None
    chunks: int
    schedule: str
    sizes: list[int]


class _Chunk(NamedTuple):
    x: Any
    y: Any
    samples: int


class Pipeline(nn.Module):  # type: ignore[misc]
    """Holds this stage's `layers`, under the names that they have in an nn.Sequential of all.

    A layer may be a function that makes one. `sizes` lists how many each stage holds, and is by
    default even by parameters. A batch passes in `chunks`, by the `schedule` "1f1b" or "gpipe".
    `loss(output, y)` gives a chunk's mean, and `weight(y)` what it is the mean over: by default,
    the samples. Weights that modules share are tied. Where functions make the layers, `tied` says
    so, as in {"9.weight": "0.weight"}.
    """

    def __init__(
        self,
        layers: Any,
        mesh: Mesh,
        loss: Callable[[Any, Any], Any],
        *,
        chunks: int,
        schedule: str = "1f1b",
        sizes: Sequence[int] | None = None,
        weight: Callable[[Any], Any] | None = None,
        tied: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        self._mesh, axis = mesh, check_mesh(mesh).pipeline
        _check_setting(layers, mesh, loss, weight)
        require_choice("schedule", schedule, SCHEDULES)
        chunks, named = require_count("chunks", chunks, 1), by_name("layers", layers)
        builder = Builder(named, mesh)
        sizes = balance_stages(named, axis.size) if sizes is None else sizes
        sizes = check_sizes("sizes", sizes, axis.size, len(named), minimum=1)
        self._options = _Options(loss, weight, chunks, schedule, sizes)
        stages = (stage for stage, size in enumerate(sizes) for _ in range(size))
        stage_of = dict(zip(named, stages, strict=True))
        for name in named:
            if stage_of[name] == axis.index:
                self.add_module(name, builder[name])
        mark_absent(self, (name for name in named if name not in self._modules))
        self._ties = tie_weights(named, stage_of, axis.index, builder, tied or {})
        self._forms: dict[object, tuple[int, Any]] = {}  # samples and output, by a sample's shape

    def forward(self, x: Any, y: Any = None) -> Any:
        """All stages call it with the same batch, and get the same result.

        With `y` it runs forward and backward, and gives the mean loss, whose `backward()` delivers
        this stage's gradients. Without, it gives the output, outside autograd.
        """
        chunks = _cut(x, y, self._options.chunks)
        held = itertools.chain(self.parameters(), self.buffers(), tensors_in(x))
        device = next(held).device
        if y is None:
            with torch.no_grad():
                return self._predict(chunks, device)
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in((x, y))):
            raise InvalidArgument(
                "a pipeline gives its batch no gradient. Detach it, or make what computes it "
                "one of the layers."
            )
        with contextlib.suppress(Void), Relay(self._mesh) as relay:
            return self._learn(chunks, relay, device)
        return _as_loss(torch.zeros(()), device)

    def _learn(self, chunks: list[_Chunk], relay: Relay, device: Any) -> Any:
        axis, is_learning = self._mesh.pipeline, torch.is_grad_enabled()
        # A chunk that weighs nothing is left out, since its mean is NaN.
        weighed = [(chunk, weight) for chunk in chunks if (weight := self._weigh(chunk))]
        weights = [weight for _, weight in weighed]
        call = f"{'a loss' if is_learning else 'a loss without gradients'} by the weights"
        work = self._begin(f"{call} {[f'{each:g}' for each in weights]}", weights, relay, device)
        terms = []
        for turn in turns(self._options.schedule, axis.index, axis.size, len(weighed)):
            if turn.is_forward:
                chunk, weight = weighed[turn.chunk]
                score = partial(self._score, chunk.y, weight / sum(weights))
                terms.append(work.forward(turn.chunk, chunk.x, score))
            elif is_learning:
                work.backward(turn.chunk)
        for tie in self._ties if is_learning else ():
            work.sum_tied(self.get_parameter(tie.name), tie.stages)
        terms = relay.gather(terms)[-1]
        loss = torch.stack(terms).sum() if terms else torch.tensor(math.nan)
        return work.hand_over(_as_loss(loss, device))

    def _predict(self, chunks: list[_Chunk], device: Any) -> Any:
        lengths = [chunk.samples for chunk in chunks]
        form = tuple(each.shape[1:] for each in tensors_in(chunks[0].x))
        with contextlib.suppress(Void), Relay(self._mesh) as relay:
            work = self._begin(f"no y, and chunks of {lengths}", lengths, relay, device)
            outputs = [work.forward(n, chunk.x, lambda y: y) for n, chunk in enumerate(chunks)]
            output = mapped(partial(_rejoin, device), *relay.gather(outputs)[-1])
            if sum(lengths):
                self._forms[form] = sum(lengths), mapped(lambda each: each.to("meta"), output)
            return output
        if form not in self._forms:  # Only the last stage could say what the output looks like.
            raise Peers(self._mesh.pipeline).loss()
        samples, like = self._forms[form]
        return mapped(partial(_filler, sum(lengths), samples, device), like)

    def _begin(self, call: str, chunks: Sequence[object], relay: Relay, device: Any) -> Pass:
        options = self._options
        relay.agree(f"{call}, the schedule {options.schedule} and the sizes {options.sizes}")
        return Pass([*self._modules.values()], self._mesh.pipeline, relay, len(chunks), device)

    def _weigh(self, chunk: _Chunk) -> float:
        if self._options.weight is None:
            return chunk.samples
        return require_number("what weight(y) gives", self._options.weight(chunk.y), 0)

    def _score(self, y: Any, share: float, output: Any) -> Any:
        loss = self._options.loss(output, y)
        if not torch.is_tensor(loss) or loss.numel() != 1:
            got = f"the shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            raise InvalidArgument(
                f"loss(output, y) must give a tensor of one number, the chunk's mean; got {got}"
            )
        return loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32)) * share


def _check_setting(layers: Any, mesh: Mesh, loss: Any, weight: Any) -> None:
    if mesh.expert.size > 1:
        raise InvalidArgument("a pipeline does not work with expert ranks; use one or the other")
    if isinstance(layers, nn.Sequential) and type(layers).forward is not nn.Sequential.forward:
        raise InvalidArgument(
            f"a pipeline would not run the forward of {type(layers).__name__}; make that a layer"
        )
    if not callable(loss) or not (weight is None or callable(weight)):
        raise InvalidArgument(
            f"loss(output, y) and weight(y) must be functions; got {loss!r} and {weight!r}"
        )
    if isinstance(loss, nn.Module) and any(each.requires_grad for each in loss.parameters()):
        raise InvalidArgument("the loss's parameters would not be trained; move them to a layer")


def _cut(x: Any, y: Any, most: int) -> list[_Chunk]:
    tensors = tensors_in((x, y))
    if not tensors_in(x) or len({each.shape[:1] for each in tensors}) > 1 or not tensors[0].ndim:
        raise InvalidArgument(
            "x and y must be tensors, or tuples, lists or dicts of them, with the samples along "
            f"axis 0; got the shapes {[tuple(each.shape) for each in tensors]}"
        )
    samples = len(tensors[0])
    sizes = even_sizes(samples, max(1, min(most, samples)))
    # Views would share a version, so that a layer which changes one in place would spoil all.
    pieces = ([piece.data for piece in each.split(sizes)] for each in tensors)
    rows = zip(sizes, *pieces, strict=True)
    return [refilled(_Chunk(x, y, size), row) for size, *row in rows]


def _as_loss(value: Any, device: Any) -> Any:
    """It has a backward even on a stage that trains nothing."""
    return value.to(device).requires_grad_(torch.is_grad_enabled()).clone()


def _rejoin(device: Any, *pieces: Any) -> Any:
    return torch.cat([torch.atleast_1d(piece) for piece in pieces]).to(device)


def _filler(samples: int, its_samples: int, device: Any, like: Any) -> Any:
    return like.new_zeros(len(like) * samples // its_samples, *like.shape[1:], device=device)
