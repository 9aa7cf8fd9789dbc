"""Collectives inside autograd, in pairs of which each is the other's backward.

A *shared* tensor is the same on all ranks and counts once: each rank computes the same loss from
it, and holds its whole gradient. Any other tensor is a rank's *own*.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from actorcomm.errors import InvalidArgument, Mismatch, require_count
from actorcomm.rank.communicator import Communicator
from actorcomm.torch.parallel import streams
from actorcomm.torch.parallel.mesh import Axis
from actorcomm.torch.parallel.peers import Peers
from actorcomm.torch.parallel.shares import check_sizes, even_sizes, stretch_of

Over = Axis | Communicator
Sizes = Sequence[int] | int | None
Move = Callable[[Any], Any]


def all_reduce_forward(x: Any, over: Over) -> Any:
    """The shared sum of the ranks' own `x`. Backward passes the gradient on as it is."""
    peers = _check(x, over)
    return _apply(peers, x, partial(_sum, peers), _same, is_shared=True)


def all_reduce_backward(x: Any, over: Over) -> Any:
    """The shared `x`, for each rank's own use. Backward sums the ranks' gradients."""
    peers = _check(x, over)
    return _apply(peers, x, _same, partial(_sum, peers))


def split(x: Any, over: Over, dim: int = 0, *, sizes: Sizes = None) -> Any:
    """This rank's part of the shared `x`. Backward is `join`."""
    how = _dividing(x, over, dim, sizes)
    return _apply(how[0], x, partial(_take, *how), partial(_gather, *how))


def join(x: Any, over: Over, dim: int = 0, *, sizes: Sizes = None) -> Any:
    """The ranks' parts end to end, as a shared tensor. Backward is `split`.

    Parts of different lengths need `sizes`: each rank's, or their total if `split` made them.
    """
    how = _joining(x, over, dim, sizes)
    return _apply(how[0], x, partial(_gather, *how), partial(_take, *how), is_shared=True)


def all_gather(x: Any, over: Over, dim: int = 0, *, sizes: Sizes = None) -> Any:
    """As `join`, but for each rank's own use. So backward is `reduce_scatter`."""
    how = _joining(x, over, dim, sizes)
    return _apply(how[0], x, partial(_gather, *how), partial(_scatter_sum, *how))


def reduce_scatter(x: Any, over: Over, dim: int = 0, *, sizes: Sizes = None) -> Any:
    """This rank's part of the sum of the ranks' own `x`. Backward is `all_gather`."""
    how = _dividing(x, over, dim, sizes)
    return _apply(how[0], x, partial(_scatter_sum, *how), partial(_gather, *how))


def all_to_all(
    x: Any,
    over: Over,
    dim: int = 0,
    *,
    sizes: Sizes = None,
    received: Sequence[int] | None = None,
) -> Any:
    """Give each rank its part of `x`, and join what they give this one. Backward is the way back.

    `received` lists the lengths that come, unless each is that of this rank's part for itself.
    """
    peers, dim, given = _dividing(x, over, dim, sizes)
    taken = [given[peers.index]] * peers.size
    if received is not None:
        taken = check_sizes("received", received, peers.size)
    trade = partial(_trade, peers, dim)
    return _apply(peers, x, partial(trade, given, taken), partial(trade, taken, given))


class _Pair(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Any, there: Move, back: Move) -> Any:
        context.moves = back, there
        return there(x)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return _Pair.apply(gradient, *context.moves), None, None


def _apply(peers: Peers, x: Any, there: Move, back: Move, is_shared: bool = False) -> Any:
    if peers.size == 1:
        return x
    if peers.axis is not None and peers.axis is peers.axis._mesh.tensor:
        (streams.rejoin if is_shared else streams.part)(peers.index, x.device)
    return _Pair.apply(x, there, back)


def _check(x: Any, over: Over, dim: int | None = None) -> Peers:
    if not torch.is_tensor(x):
        raise InvalidArgument(f"x must be a torch tensor; got {type(x).__name__}")
    if dim is not None and dim not in range(-x.ndim, x.ndim):
        raise InvalidArgument(f"dim must be an axis of x, of shape {tuple(x.shape)}; got {dim!r}")
    return Peers(over)


def _dividing(x: Any, over: Over, dim: int, sizes: Sizes) -> tuple[Peers, int, list[int]]:
    peers = _check(x, over, dim)
    listed = _listed(x.shape[dim] if sizes is None else sizes, peers)
    return peers, dim, check_sizes("sizes", listed, peers.size, x.shape[dim])


def _joining(x: Any, over: Over, dim: int, sizes: Sizes) -> tuple[Peers, int, list[int]]:
    peers = _check(x, over, dim)
    listed = _listed(x.shape[dim] * peers.size if sizes is None else sizes, peers)
    return peers, dim, check_sizes("sizes", listed, peers.size)


def _listed(sizes: Sequence[int] | int, peers: Peers) -> Sequence[int]:
    if isinstance(sizes, Sequence):
        return sizes
    return even_sizes(require_count("sizes, unless it is a list,", sizes, 0), peers.size)


def _same(x: Any) -> Any:
    return x


def _sum(peers: Peers, x: Any) -> Any:
    return peers.run(lambda group: group.all_reduce(x), partial(torch.zeros_like, x))


def _take(peers: Peers, dim: int, sizes: list[int], x: Any) -> Any:
    own = stretch_of(sizes, peers.index)
    return x.narrow(dim, own.start, len(own)).clone()


def _gather(peers: Peers, dim: int, sizes: list[int], x: Any) -> Any:
    parts = peers.run(lambda group: group.all_gather_list(x), partial(_zeros, x, dim, sizes))
    return torch.cat(_expect(parts, x, dim, sizes), dim)


def _scatter_sum(peers: Peers, dim: int, sizes: list[int], x: Any) -> Any:
    own = sizes[peers.index]
    if sizes != even_sizes(x.shape[dim], peers.size):
        terms = _trade(peers, dim, sizes, [own] * peers.size, x)
        return terms.unflatten(dim, (peers.size, own)).sum(dim % x.ndim, dtype=x.dtype)
    rows = x.movedim(dim, 0)
    total = peers.run(lambda group: group.reduce_scatter(rows), lambda: _zeros(rows, 0, [own])[0])
    return total.movedim(0, dim).contiguous().detach()  # A view could not be changed in place.


def _trade(peers: Peers, dim: int, given: list[int], taken: list[int], x: Any) -> Any:
    sent = [*x.split(given, dim)]
    parts = peers.run(lambda group: group.all_to_all(sent), partial(_zeros, x, dim, taken))
    return torch.cat(_expect(parts, x, dim, taken), dim)


def _shapes(like: Any, dim: int, sizes: list[int]) -> list[tuple[int, ...]]:
    return [(*like.shape[:dim], size, *like.shape[dim:][1:]) for size in sizes]


def _zeros(like: Any, dim: int, sizes: list[int]) -> list[Any]:
    return [like.new_zeros(shape) for shape in _shapes(like, dim, sizes)]


def _expect(parts: list[Any], like: Any, dim: int, sizes: list[int]) -> list[Any]:
    """Sizes are told and not found out, since after a loss there is nobody to ask."""
    came, due = [tuple(part.shape) for part in parts], _shapes(like, dim, sizes)
    if came != due:
        raise Mismatch(
            f"the ranks' parts have the shapes {came}, and this rank expects {due}. They may "
            f"differ only along dim {dim}, by the lengths that `sizes` or `received` lists."
        )
    if others := {part.dtype for part in parts} - {like.dtype}:
        raise Mismatch(f"this rank's part is {like.dtype}, and another's is {others.pop()}")
    return [part.to(like.device) for part in parts]
