"""What members tell and hand each other at a boundary. All of it goes on over a loss's survivors.

None of it touches a disk.
"""

import socket
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from actorcomm import storage
from actorcomm.arrays.values import NO_DATA
from actorcomm.comm import exchanges, offers
from actorcomm.comm.channel import Channel
from actorcomm.comm.handover import Handover, Parcel
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import Party, Pending, Procedure, Raised, Steps
from actorcomm.comm.standing import Standing
from actorcomm.rank.holdings import fetch
from actorcomm.rank.saving import speaks_for_node
from actorcomm.storage import Flat
from actorcomm.training.checkpoints import layout
from actorcomm.training.checkpoints.layout import Copy, Seat
from actorcomm.training.checkpoints.ledger import Desk, Ledger, Report

SIGNATURE = "a trainer's checkpoint"
_HAS_NEWS = b"!"


class Meeting(NamedTuple):
    reports: list[Report]
    ledger: Ledger  # as it was before
    token: str  # for what is begun now
    speaks_for_node: bool


class Dispatch(NamedTuple):
    view: int
    members: tuple[int, ...]
    owners: list[int]  # who have parts of their own
    copies: list[Copy]
    parts: dict[int, Flat]  # that have come to this member, by owner


def meet(job: Channel, report: Report, ledger: Ledger, has_news: bool) -> Operation[Meeting | None]:
    """If nobody has news, it is one barrier, and gives None."""

    def pending() -> Pending:
        return outlasting(SIGNATURE, partial(_meet, job.standing, report, ledger, has_news))

    if has_news or job.standing.is_short:
        return job.submit(pending())
    quiet = exchanges.meeting(SIGNATURE)
    return job.all_reduce(quiet, NO_DATA, NO_DATA, lambda _: None, True, pending)


def _meet(
    standing: Standing, report: Report, ledger: Ledger, has_news: bool, party: Party
) -> Steps:
    if standing.is_short:  # It may have come to that since the call.
        report, has_news = report._replace(halts=True), True
    header = exchanges.header_of(SIGNATURE, _HAS_NEWS * has_news)
    quiet = None if has_news else exchanges.nothing_but(False)
    if not (
        yield exchanges.planned(
            party, SIGNATURE, header, quiet, lambda notes: exchanges.nothing_but(any(notes))
        )
    ):
        return None
    news = yield from offers.tell(SIGNATURE, (report, storage.new_token()), party)
    reports = [Report._make((*fields, Desk(*desk))) for (*fields, desk), _ in news]
    informed = [place for place, each in enumerate(reports) if not each.is_new]
    if 0 < len(informed) < len(reports):
        own = ledger if party.place == informed[0] else None
        ledger = Ledger(*(yield from offers.tell(SIGNATURE, own, party))[informed[0]])
    return Meeting(reports, ledger, news[0][1], speaks_for_node(party))


def dispatch(
    job: Channel, disk: str, own: Flat | None, avoided: Sequence[int]
) -> Operation[Dispatch]:
    """Settle who writes what, and bring each rank's `own` part to the disks it does not see."""

    @cache
    def on_host() -> object:
        assert own is not None
        return own.outline, {name: fetch(array) for name, array in own.arrays.items()}

    def procedure(party: Party) -> Steps:
        news = yield from offers.tell(
            SIGNATURE, (own is not None, socket.gethostname(), disk), party
        )
        rows = list(zip(party.ranks, party.planner.network.nodes, news, strict=True))
        seats = [Seat(rank, node, *where) for rank, node, (_, *where) in rows]
        owners = [rank for rank, _, (owns, *_) in rows if owns]
        copies, me = layout.lay_out(seats, owners, avoided), party.ranks[party.place]
        parts = {}
        for giver_of in layout.in_rounds([copy.writer_of for copy in copies]):
            taken = yield from hand_over(SIGNATURE, party, giver_of, on_host)
            if isinstance(taken, Raised):
                return taken
            if taken:
                parts[giver_of[me]] = Flat(*taken[0])
        return Dispatch(party.view.number, party.ranks, owners, copies, parts)

    return job.submit(outlasting(SIGNATURE, procedure))


def hand_over(
    signature: str, party: Party, giver_of: dict[int, int], give: Callable[[], Any]
) -> Steps:
    """Between ranks. Returns what this one has taken, in a list of one or none, or `Raised`."""
    place_of = {rank: place for place, rank in enumerate(party.ranks)}
    donors = [place_of[giver_of[rank]] if rank in giver_of else None for rank in party.ranks]
    parcel = Parcel(give()) if party.place in donors else None
    return Handover(signature, party, donors).run(parcel)


def outlasting(signature: str, procedure: Procedure) -> Pending:
    """It starts again after a loss, which it leaves for the next sync to acknowledge."""
    return Pending(Operation(signature), procedure, outlasts_losses=True)
