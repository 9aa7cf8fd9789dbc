"""How an all-reduce crosses between members that have a GPU and members that have none.

*Folded*: the GPUs reduce among themselves, and each crosses the bus with only its share of the
array, which it trades with every CPU member. *Staged*: each GPU copies its whole array to the host,
and all members reduce there by the planner's best algorithm.
"""

from collections.abc import Sequence

from actorcomm.schedules import costs
from actorcomm.schedules.costs import Edge, Phase
from actorcomm.schedules.pattern import Kind, Pattern, even_shares
from actorcomm.schedules.planner import Planner

ASSUMED_BUS_BYTES_PER_S = 12e9  # PCIe 3.0 x16, which also stands for the links between GPUs


def is_folding_cheaper(planner: Planner, pattern: Pattern, gpus: Sequence[int]) -> bool:
    """`gpus` are places. All members come to the same answer."""
    network, nbytes, count = planner.network, pattern.nbytes, len(gpus)
    nodes, bus_s = network.nodes, nbytes / ASSUMED_BUS_BYTES_PER_S
    if pattern.kind is not Kind.ALL_REDUCE or pattern.algorithm != "auto" or count < 2:
        return False
    if len(set(nodes)) == 1:  # One memory carries it all, and folding puts fewer bytes through it.
        return True
    cpus = sorted(set(range(len(nodes))).difference(gpus))
    trade = Phase(1, [Edge(cpu, gpu, 1 / count) for cpu in cpus for gpu in gpus])
    order = [place for place in network.layout.order if place in gpus]
    hops = zip(order, order[1:] + order[:1], strict=True)
    ring = Phase(count - 1, [Edge(a, b, 1 - 1 / count) for a, b in hops if nodes[a] != nodes[b]])
    trade_s, ring_s = (costs.phase_cost(each, network).seconds(nbytes, 0) for each in (trade, ring))
    folded_s = 2 * (trade_s + 2 * costs.meeting_s(network) + max(ring_s, bus_s * (1 - 1 / count)))
    return folded_s + bus_s * (len(cpus) + 1) / count <= planner.predict(pattern)[1] + 2 * bus_s


def gpu_shares(pattern: Pattern, gpus: Sequence[int], size: int) -> tuple[int, ...]:
    """The bytes of each member's share, of which a CPU member has none."""
    shares = even_shares(pattern.nbytes, pattern.dtype.itemsize, len(gpus))
    by_place = dict(zip(gpus, shares, strict=True))
    return tuple(by_place.get(place, 0) for place in range(size))
