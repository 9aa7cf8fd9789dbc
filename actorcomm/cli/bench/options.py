"""The options that several benchmarks share."""

from pathlib import Path
from typing import Annotated

import typer

from actorcomm.cli.bench.plots import check_path
from actorcomm.cli.bench.work import MAX_RANKS

Ranks = Annotated[
    int, typer.Option("--ranks", "-n", min=1, max=MAX_RANKS, help="On all nodes together.")
]
Nodes = Annotated[
    int, typer.Option(min=1, help="Spread the ranks over so many nodes, with TCP between them.")
]
Transport = Annotated[str, typer.Option(help="auto, shm or tcp, as in connect().")]
Device = Annotated[
    str, typer.Option(help="cpu, or cuda to time an all-reduce of CuPy arrays beside bare NCCL.")
]
Sizes = Annotated[str, typer.Option(help="Separated by commas.")]
Rounds = Annotated[int, typer.Option(min=1, help="Turns per rival and size.")]
Only = Annotated[str, typer.Option(help="Collectives, separated by commas, or all.")]
Peers = Annotated[
    str | None,
    typer.Option(
        help="mpi, gloo, both with a comma, or none. If left out: those installed, "
        "but no MPI beside TCP, and none beside --algorithms. With --device cuda: nccl or none."
    ),
]
Algorithms = Annotated[
    str | None,
    typer.Option(help="Compare auto with these of ours, separated by commas, or with all."),
]
Api = Annotated[
    str,
    typer.Option(
        help="own, or torch to time our backend of torch.distributed, by default beside Gloo."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")]
Plot = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", callback=check_path, help="Draw the figures, as .png, .svg or .pdf."
    ),
]
