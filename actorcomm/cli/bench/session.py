"""One benchmark of collectives, from its options to its report."""

import sys
from collections.abc import Sequence
from pathlib import Path

from actorcomm.cli.bench import plots, report
from actorcomm.cli.bench.collectives import COLLECTIVES, Collective
from actorcomm.cli.bench.cuda import caveat_for
from actorcomm.cli.bench.figures import Row, rows_of
from actorcomm.cli.bench.lineup import check_api, choose_peers, start_crews
from actorcomm.cli.bench.panels import panel_of
from actorcomm.cli.bench.placement import Placement
from actorcomm.cli.bench.sizes import parse_size
from actorcomm.cli.bench.turns import Case, Rival, compare
from actorcomm.errors import InvalidArgument, require_choice


def run_session(
    placement: Placement,
    only: str,
    sizes: str,
    rounds: int,
    peers: str | None,
    algorithms: str | None,
    as_json: bool,
    plot: Path | None,
    api: str = "own",
) -> None:
    check_api(api, placement, algorithms is not None)
    peers = peers or ("gloo" if api == "torch" else None)
    nbytes = [parse_size(size) for size in sizes.split(",")]
    collectives = _choose_collectives(_words(only), placement.ranks)
    entries: dict[Collective, Sequence[str | None]] = dict.fromkeys(collectives, (None,))
    if algorithms is not None:
        entries, peers = _choose_algorithms(_words(algorithms), collectives), peers or "none"
    chosen_peers = choose_peers(None if peers is None else _words(peers), placement)
    rows: list[Row] = []
    conditions, panels = f"{placement}; median of {rounds} turns", []
    with start_crews(api, chosen_peers, placement) as (ours, *others):
        for collective, names in entries.items():
            rivals = [*(Rival(ours, name) for name in names), *map(Rival, others)]
            fitted = dict.fromkeys(collective.fit(size, placement.ranks) for size in nbytes)
            for in_place in (True, False) if collective.in_place_too else (False,):
                table = []
                for size in fitted:
                    case = Case(collective.name, size, in_place)
                    table += rows_of(case, rivals, compare(rivals, case, rounds), placement)
                if not as_json:
                    report.print_table(table, conditions)
                rows += table
                panels.append(panel_of(table))
    caveat = caveat_for(placement)
    if as_json:
        report.print_json(rows, caveat)
    elif caveat:
        print(caveat)
    plots.draw(plot, f"{conditions}\n{caveat or ''}", panels)


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.lower().split(",")]


def _choose_collectives(names: Sequence[str], ranks: int) -> list[Collective]:
    for name in names:
        require_choice("each collective", name, [*COLLECTIVES, "all"])
    chosen = COLLECTIVES if "all" in names else dict.fromkeys(names)
    if ranks < 2 and "send-recv" in chosen:
        raise InvalidArgument("send-recv needs 2 ranks; raise --ranks, or leave it out of --only")
    return [COLLECTIVES[name] for name in chosen]


def _choose_algorithms(
    names: Sequence[str], collectives: Sequence[Collective]
) -> dict[Collective, Sequence[str | None]]:
    """For each collective that has any of these: `auto`, and then those."""
    known = dict.fromkeys(name for each in collectives for name in each.algorithms)
    if not known:
        chosen = ", ".join(each.name for each in collectives)
        raise InvalidArgument(f"there is no choice of algorithm in {chosen}; drop --algorithms")
    for name in names:
        require_choice("each algorithm", name, [*known, "auto", "all"])
    if set(names) == {"auto"}:
        raise InvalidArgument(f"auto needs a rival; add one of {', '.join(known)}, or use all")
    entries: dict[Collective, Sequence[str | None]] = {}
    for each in collectives:
        if fixed := [name for name in each.algorithms if name in names or "all" in names]:
            entries[each] = ["auto", *fixed]
        else:
            print(f"{each.name} has none of these algorithms, and is left out", file=sys.stderr)
    return entries
