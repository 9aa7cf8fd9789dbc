"""A benchmark describes its figures as panels, and only this module knows how they are drawn."""

import itertools
import math
import tempfile
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from actorcomm.errors import ActorcommError, InvalidArgument, install_command, require_choice

SUFFIXES = (".png", ".svg", ".pdf")
MAX_COLUMNS = 3
MAX_MARKED_POINTS = 16
PANEL_INCHES = 6.4, 4.0
TITLE_LETTERS = 62  # on a line, for each column

# A `$` starts no formula, whatever the user's matplotlibrc says, and an SVG's text stays text.
_SETTINGS = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}
_TARGET = {"color": "black", "linestyle": ":", "label": "target"}


@dataclass(frozen=True)
class Lines:
    title: str
    x_label: str
    y_label: str
    series: Mapping[str, Mapping[float, float]]  # by name, y at each x
    x_ticks: Mapping[float, str] = field(default_factory=dict)
    log_x: bool = False
    log_y: bool = False
    y_range: tuple[float, float] | None = None  # By default it starts at 0, unless `log_y`.
    target: float | None = None


@dataclass(frozen=True)
class Bars:
    title: str
    unit: str
    series: Mapping[str, Mapping[str, float]]  # by name, the length in each group
    targets: Mapping[str, float] = field(default_factory=dict)  # by group
    log: bool = False


Panel = Lines | Bars


def check_path(path: Path | None) -> Path | None:
    """Refuse now what `draw` would fail at once all has been measured. This leaves no file."""
    if path is None:
        return None
    require_choice("the suffix of --plot", path.suffix.lower(), SUFFIXES)
    try:
        import_module("matplotlib.figure")
    except ImportError as error:
        raise InvalidArgument(
            f"--plot needs matplotlib ({error}); run {install_command('bench')}"
        ) from None
    try:
        try:  # From Python 3.14 on, `exists` hides every error.
            path.open("r+b").close()
        except FileNotFoundError:
            tempfile.TemporaryFile(dir=next(filter(Path.exists, path.absolute().parents))).close()
    except OSError as error:
        raise InvalidArgument(f"{_unwritable(path, error)}; give --plot another path") from None
    return path


def draw(path: Path | None, title: str, panels: Sequence[Panel]) -> None:
    """Without a path it does nothing. Missing folders are made."""
    if path is None:
        return
    # Unlike pyplot, a bare Figure needs no display.
    matplotlib, figures = import_module("matplotlib"), import_module("matplotlib.figure")
    columns = 2 if len(panels) == 4 else min(len(panels), MAX_COLUMNS)
    rows, (width, height) = math.ceil(len(panels) / columns), PANEL_INCHES
    names = dict.fromkeys(name for panel in panels for name in panel.series)
    palette = matplotlib.colormaps["tab20"].colors  # in pairs of a strong and a pale one
    colours = dict(zip(names, itertools.cycle([*palette[::2], *palette[1::2]])))
    with matplotlib.rc_context(_SETTINGS):
        figure = figures.Figure((width * columns, height * rows + 0.5), 100, layout="constrained")
        figure.get_layout_engine().set(hspace=0.07)
        figure.suptitle(_wrap(title, columns))
        for number, panel in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, number)
            axes.set_title(_wrap(panel.title, 1), fontsize="medium")
            axes.set_axisbelow(True)
            if isinstance(panel, Lines):
                _draw_lines(axes, panel, colours)
            else:
                _draw_bars(axes, panel, colours)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path)
        except OSError as error:
            raise ActorcommError(_unwritable(path, error)) from None


def _draw_lines(axes: Any, panel: Lines, colours: Mapping[str, Any]) -> None:
    legend = {}
    for (name, points), marker in zip(panel.series.items(), itertools.cycle("os^Dv")):
        marker = marker if len(points) <= MAX_MARKED_POINTS else ""
        xs = sorted(points)
        [legend[name]] = axes.plot(xs, [points[x] for x in xs], marker=marker, color=colours[name])
    if panel.target is not None:
        legend["target"] = axes.axhline(panel.target, **_TARGET)
    axes.set(xlabel=panel.x_label, ylabel=panel.y_label)
    for axis, is_log in (("x", panel.log_x), ("y", panel.log_y)):
        if is_log:
            _make_logarithmic(axes, axis)
    if panel.x_ticks:
        axes.set_xticks([*panel.x_ticks], [*panel.x_ticks.values()])
        axes.set_xticks([], minor=True)
    if panel.y_range or not panel.log_y:
        axes.set_ylim(panel.y_range or (0, 1.1 * axes.get_ylim()[1]))
    axes.grid(alpha=0.3)
    _add_legend(axes, legend)


def _draw_bars(axes: Any, panel: Bars, colours: Mapping[str, Any]) -> None:
    """They lie flat, so that long names fit."""
    groups = [*dict.fromkeys(group for lengths in panel.series.values() for group in lengths)]
    legend, thickness = {}, 0.8 / len(panel.series)
    for place, group in enumerate(groups):
        present = {name: each[group] for name, each in panel.series.items() if group in each}
        for number, (name, length) in enumerate(present.items()):
            middle = place + (number - (len(present) - 1) / 2) * thickness
            legend[name] = axes.barh(middle, length, 0.9 * thickness, color=colours[name])
            axes.bar_label(legend[name], [_number(length)], padding=3, fontsize="small")
        if group in panel.targets:
            target = panel.targets[group]
            [legend["target"]] = axes.plot([target] * 2, [place - 0.45, place + 0.45], **_TARGET)
    axes.set_yticks(range(len(groups)), groups)
    axes.set(xlabel=panel.unit, ylim=(len(groups) - 0.3, -0.7), xmargin=0.22)
    if panel.log:
        _make_logarithmic(axes, "x")
    else:
        axes.locator_params("x", nbins=5)
    axes.grid(axis="x", alpha=0.3)
    _add_legend(axes, legend)


def _make_logarithmic(axes: Any, which: str) -> None:
    """matplotlib's own labels for such an axis are formulas."""
    axes.set(**{f"{which}scale": "log"})
    axis, (low, high) = getattr(axes, f"{which}axis"), getattr(axes, f"get_{which}lim")()
    if which == "y" and high < 10 * low:  # Small differences should look small.
        axes.set_ylim(low / 2, 2 * high)
    labelled = "" if high > 100 * low else "25"
    axis.set_major_formatter(lambda value, _: _number(value))
    axis.set_minor_formatter(lambda value, _: _number(value) * (f"{value:e}"[0] in labelled))


def _add_legend(axes: Any, legend: Mapping[str, Any]) -> None:
    """Beside the panel, where it hides nothing."""
    if named := {name: artist for name, artist in legend.items() if name}:
        place = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
        axes.legend(named.values(), named, fontsize="small", frameon=False, **place)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _wrap(title: str, columns: int) -> str:
    return "\n".join(textwrap.fill(line, TITLE_LETTERS * columns) for line in title.splitlines())


def _unwritable(path: Path, error: OSError) -> str:
    return f"the plot cannot be written to {path}: {error.strerror or error}"
