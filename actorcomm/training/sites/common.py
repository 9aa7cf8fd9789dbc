"""The model that all sites have agreed on, and the exchange that ends a round.

It is kept apart from the model that a site trains, so a round can end while that one is in use.
A site changes it only once the exchange's last collective has committed.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from actorcomm.arrays import sides
from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.layout import as_array
from actorcomm.comm import reductions
from actorcomm.compression.codec import Codec
from actorcomm.errors import InvalidArgument, MembershipChanged
from actorcomm.optim.actor import Export, Import, Register, Update
from actorcomm.optim.learner import RuleLearner, copy_beside
from actorcomm.optim.rules import Rule
from actorcomm.rank.communicator import Communicator
from actorcomm.training.flight import Flight
from actorcomm.training.options import Options
from actorcomm.training.recovery import recover
from actorcomm.training.replica import Replica
from actorcomm.training.script import Waits, outcome
from actorcomm.training.sites.buffers import CommonBuffers, Offer
from actorcomm.training.sites.replies import Call, Outcome, Reply, judge, table_of
from actorcomm.training.stepping import Stepper
from actorcomm.training.streams import alone_on_the_gpu


class CommonModel:
    """The `outer` rule takes the sites' mean change, negated, for a gradient."""

    def __init__(
        self, comm: Communicator, replica: Replica, stepper: Stepper, options: Options, outer: Rule
    ) -> None:
        self._comm, self._replica, self._stepper, self._options = comm, replica, stepper, options
        self.weights: dict[str, Array] = {}  # of the parameters that have been trained so far
        self._buffers = CommonBuffers({})
        self._model, self._updates = next(comm._model_numbers), itertools.count(1)
        learner = RuleLearner(self.weights, outer)
        self._outer, self._registration = outer, stepper.ask(Register(self._model, learner)).wait()

    # Only where the user's thread runs these, since they touch the site's own model.

    def begin(self) -> None:
        """Take the site's model for the common one."""
        self.weights.clear()
        self.take_in(self._replica.trained())
        with alone_on_the_gpu():
            self._buffers = CommonBuffers(self._own_buffers())

    def take_in(self, names: Mapping[str, object]) -> None:
        """Those that have been frozen until now are the same on all sites."""
        if fresh := {n: self._replica.params[n] for n in names if n not in self.weights}:
            with alone_on_the_gpu():
                self.weights.update((name, copy_beside(each, each)) for name, each in fresh.items())

    def give_out(self) -> None:
        """Make the site's model the common one."""
        with alone_on_the_gpu():
            for name, weights in self.weights.items():
                sides.copy(self._replica.params[name], weights)
            for name, buffer in self._own_buffers().items():
                sides.copy(as_array(buffer, name), self._buffers.values[name])

    def load(self, state: Mapping[str, Any]) -> Waits[None]:
        """Once the site's model has the parameters that go with it."""
        self.weights.clear()
        self.take_in(dict.fromkeys(state["names"]))
        self._buffers = CommonBuffers(state["buffers"])
        outer = state["outer"] | {"params": {}}
        yield from outcome(self._stepper.ask(Import(self._model, outer)))
        self.give_out()

    # On whichever thread speaks for the site. A reply without weight leaves its model alone.

    def export(self) -> dict[str, Any]:
        """Without the `weights`, which travel in the place of the site's own."""
        outer = self._stepper.ask(Export(self._model)).wait() | {"params": None}
        return {"names": list(self.weights), "buffers": self._buffers.values, "outer": outer}

    def close(self, call: Call, reply: Reply) -> Waits[Outcome]:
        """End a round with the sites that are left, however many die meanwhile."""
        self._outer.check()
        offer = self._gather_changes(reply.weight)
        codec = self._stepper.feedback.codec_for(self._options.codec)
        while True:
            try:
                flight, result, total = yield from self._exchange(call, reply, offer, codec)
                break
            except MembershipChanged:
                yield from recover(self._comm)
        if result.skipped:
            return result
        sums, weight = self._stepper.sums, math.fsum(result.weights.values())
        scale = 1 / weight if codec is None else 1.0  # A codec encodes means.
        update = Update(self._model, next(self._updates), sums.total_by_name, scale, None, True)
        if not math.isfinite((yield from outcome(self._stepper.ask(update)))):
            return result._replace(skipped=True)
        flight.commit_residuals(set(sums.params), False)
        self._buffers.commit(total, weight)
        return result

    def _gather_changes(self, weight: float) -> Offer:
        sums = self._stepper.sums
        sums.reset()
        if not weight:  # 0 * NaN would be NaN.
            return self._buffers.no_offer()
        with alone_on_the_gpu():
            buffers = self._own_buffers()
            for name, values in self._buffers.values.items():
                if tuple(buffers[name].shape) != values.shape:
                    raise InvalidArgument(
                        f"the buffer {name} changed its shape, so it has no mean. If it is a "
                        "cache, register it with persistent=False."
                    )
            for name, own in sums.params.items():
                sums.add(name, self.weights[name], weight, 1.0)
                sums.add(name, own, -weight, 1.0)
            return self._buffers.offer(buffers, weight)

    def _exchange(
        self, call: Call, reply: Reply, offer: Offer, codec: Codec | None
    ) -> Waits[tuple[Flight, Outcome, Offer]]:
        """Each collective needs all members, so all of them sum over the same sites, or raise."""
        comm, sums, options = self._comm, self._stepper.sums, self._options
        buckets = sums.buckets(options.bucket_bytes)
        flight = Flight(comm, sums, buckets, codec, self._stepper.feedback)
        table, changes, counters = table_of(call, comm.rank, reply), offer.changes.copy(), offer[1]
        flight.sum(table, "the end of a round")
        flight.begin(reply.weight, reply.weight)
        flight.end()
        if changes.size:
            flight.sum(changes, "a round's changes to the model's buffers")
        yield from flight.land()
        if counters.size:
            greatest = reductions.all_reduce(comm._channel, counters, "max", None, strict=True)
            counters = yield from outcome(greatest)
        return flight, judge(call, table.tolist()), Offer(changes, counters)

    def _own_buffers(self) -> dict[str, Any]:
        names = self._replica.buffers.names
        state = self._replica.named_state() if names else {}
        return {name: state[name] for name in names}
