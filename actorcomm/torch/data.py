"""A torch data set as a source of collated micro-batches, on the model's device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data
from torch.utils._pytree import tree_map

from actorcomm.errors import InvalidArgument, require_count
from actorcomm.torch.prefetch import Order, Prefetcher, start_method, unchanged
from actorcomm.torch.randomness import Dice
from actorcomm.training.sources import Cursor, Indices, MicroBatch, Sampling, Source, Span


@dataclass(frozen=True)
class Loading:
    """Workers get a copy of it, and take it for their data set."""

    dataset: Any
    collate: Callable[[list[Any]], Any] | None
    workers: int
    device: Any

    def __post_init__(self) -> None:
        require_count("num_workers", self.workers, 0)
        if self.collate is not None and not callable(self.collate):
            raise InvalidArgument(f"collate_fn must be a function; got {self.collate!r}")
        if isinstance(self.dataset, data.DataLoader):
            raise InvalidArgument(
                "the trainer makes the batches, so pass the DataLoader's dataset, and its "
                "collate_fn and num_workers"
            )
        if not (self.is_indexed or hasattr(self.dataset, "__iter__")):
            raise InvalidArgument(
                f"dataset must have a length and an index, or be iterable; got {self.dataset!r}"
            )

    @property
    def is_indexed(self) -> bool:
        has_both = hasattr(self.dataset, "__len__") and hasattr(self.dataset, "__getitem__")
        return has_both and not isinstance(self.dataset, data.IterableDataset)

    def open(self, sampling: Sampling) -> Source:
        return (_Indexed if self.is_indexed else _Stream)(sampling, self)

    def __getitem__(self, order: Order) -> Any:
        dataset, indices = self.dataset, order.indices
        if type(dataset) is data.TensorDataset and self.collate is None:  # The same, at once.
            return [tensor[torch.from_numpy(indices)] for tensor in dataset.tensors]
        with Dice(order.seed).rolling():
            if getattr(dataset, "__getitems__", None):
                return self.collated(dataset.__getitems__(indices.tolist()))
            return self.collated([dataset[index] for index in indices.tolist()])

    def collated(self, samples: list[Any]) -> Any:
        return (self.collate or data.default_collate)(samples)

    def on_device(self, batch: Any) -> Any:
        def move(value: Any) -> Any:
            if torch.is_tensor(value):
                return value.to(self.device, non_blocking=value.is_pinned())
            return value.to(self.device) if _moves_itself(value) else value

        return batch if self.device.type == "cpu" else tree_map(move, batch, _moves_itself)


def _moves_itself(value: object) -> bool:
    return callable(getattr(value, "to", None))


class _Indexed(Indices):
    def __init__(self, sampling: Sampling, loading: Loading) -> None:
        super().__init__(sampling, require_count("the data set's length", len(loading.dataset), 1))
        self._loading = loading
        self._prefetcher: Prefetcher | None = None
        self._epoch = -1  # of its workers
        self._planned: Callable[[range], list[range]] | None = None

    def load(self, micro: MicroBatch) -> Any:
        if self._prefetcher is not None and self._prefetcher.has_next(micro):
            return self._loading.on_device(self._prefetcher.take())
        return self._loading.on_device(self._loading[self._order_for(micro)])

    def expect(self, cursor: Cursor, own: Callable[[range], list[range]]) -> None:
        loading, span = self._loading, self.span(cursor)
        if not loading.workers or span is None or not (parts := own(span.positions)):
            return
        if self._prefetcher is None or self._epoch != cursor.epoch:
            self.close()  # New workers see what the script has done to the data set meanwhile.
            self._prefetcher = Prefetcher(loading, loading.workers, loading.device.type == "cuda")
            self._epoch = cursor.epoch
        is_planned = self._planned is not None and self._planned(span.positions) == parts
        if not (is_planned and self._prefetcher.has_next(MicroBatch(cursor.epoch, parts[0]))):
            self._planned = own
            self._prefetcher.follow(self._orders(cursor, own))

    def close(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()
        self._prefetcher = None

    def _orders(self, cursor: Cursor, own: Callable[[range], list[range]]) -> Iterator[Order]:
        epoch = cursor.epoch
        while cursor.epoch == epoch and (span := self.span(cursor)) is not None:
            yield from (self._order_for(MicroBatch(epoch, part)) for part in own(span.positions))
            cursor = cursor.after(span)

    def _order_for(self, micro: MicroBatch) -> Order:
        return Order(micro, self.indices(micro), self.sampling.seed_for("load", micro))


class _Stream(Source):
    """Every rank reads all of it, and keeps a step's samples until the step has committed."""

    def __init__(self, sampling: Sampling, loading: Loading) -> None:
        super().__init__(sampling, f"an iterable data set, drop_last={sampling.drop_last}")
        self._loading = loading
        self._samples: Iterator[Any] = iter(())
        self._window: list[Any] = []
        self._epoch, self._start = -1, 0  # of the window
        self._dice = Dice(0)

    def span(self, cursor: Cursor) -> Span | None:
        if cursor.epoch != self._epoch or cursor.position < self._start:
            self._open(cursor.epoch)
        size = self.sampling.global_batch
        least = size if self.sampling.drop_last else 1  # that a step may have
        gone = min(len(self._window), cursor.position - self._start)
        self._window, self._start = self._window[gone:], self._start + gone
        with self._dice.rolling(is_last=False):
            for sample in self._samples if len(self._window) < size + least else ():
                if self._start < cursor.position:
                    self._start += 1
                    continue
                self._window.append(sample)
                if len(self._window) == size + least:
                    break
        if (held := len(self._window)) < least:
            return None
        return Span(range(self._start, self._start + min(size, held)), held < size + least)

    def load(self, micro: MicroBatch) -> Any:
        samples = [self._window[position - self._start] for position in micro.positions]
        with Dice(self.sampling.seed_for("load", micro)).rolling():
            return self._loading.on_device(self._loading.collated(samples))

    def _open(self, epoch: int) -> None:
        dataset, workers = self._loading.dataset, self._loading.workers
        self._dice = Dice(self.sampling.seed_for("stream", MicroBatch(epoch, range(0))))
        self._window, self._epoch, self._start = [], epoch, 0
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        if workers and not isinstance(dataset, data.IterableDataset):
            raise InvalidArgument("num_workers needs an indexed data set, or an IterableDataset")
        if workers:
            dataset = data.DataLoader(
                dataset,
                None,
                num_workers=workers,
                collate_fn=unchanged,
                multiprocessing_context=start_method(),
            )
        with self._dice.rolling(is_last=False):
            self._samples = iter(dataset)
