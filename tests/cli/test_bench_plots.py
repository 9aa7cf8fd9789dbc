"""Plots: what is refused beforehand, and what a file holds."""

import sys

import pytest
from typer.testing import CliRunner

import actorcomm as ac
from actorcomm.cli.bench import app as bench
from actorcomm.cli.bench import plots
from actorcomm.cli.bench.crew import Crew
from actorcomm.cli.bench.recovery.panels import panel_of
from actorcomm.cli.commands import app
from tests.cli.plotted import texts_in


def test_names_stay_text_and_each_suffix_gives_its_format(tmp_path):
    names = [r"$\oops{$", "_hidden", "<b>&amp;", '"5$" or 6$']
    lines = plots.Lines(*names[:3], {name: {1: 2, 1000: 3000} for name in names}, log_y=True)
    plots.draw(tmp_path / "new/plot.svg", "$a$", [lines, plots.Bars("", "", {"": {"$b$": 0.25}})])
    texts = texts_in(tmp_path / "new/plot.svg")
    assert [texts.count(name) for name in names] == [2, 2, 2, 1]
    assert {"$a$", "$b$", "0.25", "1,000"} <= {*texts}
    for name, magic in (("plot.PNG", b"\x89PNG"), ("plot.pdf", b"%PDF")):
        plots.draw(plots.check_path(tmp_path / name), names[0], [lines])
        assert (tmp_path / name).read_bytes().startswith(magic)


def test_a_stuck_job_is_named_and_has_no_bar(tmp_path):
    row = {"fault": "frozen-rank", "target_s": None, "stalls_s": {"torchft": [0.777, None]}}
    plots.draw(tmp_path / "plot.svg", "", [panel_of([row])])
    texts = texts_in(tmp_path / "plot.svg")
    assert "torchft got stuck after frozen-rank" in texts
    assert "777" not in texts


@pytest.fixture
def refusal(monkeypatch):
    monkeypatch.setattr(Crew, "__enter__", lambda crew: pytest.fail("it began to measure"))

    def run(name, path):
        with pytest.raises(ac.InvalidArgument) as caught:
            CliRunner().invoke(app, ["bench", name, "--plot", str(path)], catch_exceptions=False)
        return str(caught.value)

    return run


def test_every_benchmark_refuses_a_bad_suffix_at_once(refusal, tmp_path):
    for command in bench.app.registered_commands:
        assert "one of .png, .svg, .pdf" in refusal(command.name, tmp_path / "plot.txt")


def test_an_unwritable_path_and_a_missing_matplotlib_are_refused(refusal, tmp_path, monkeypatch):
    (folder := tmp_path / "folder.png").mkdir()
    (old := tmp_path / "old.png").write_text("kept")
    assert "Is a directory" in refusal("scaling", folder)
    assert "Not a directory" in refusal("scaling", old / "plot.png")
    assert "too long" in refusal("scaling", tmp_path / f"{'x' * 300}.png")
    assert plots.check_path(old).read_text() == "kept"
    plots.check_path(tmp_path / "new/plot.png")
    assert {*tmp_path.iterdir()} == {folder, old}
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "[bench]" in refusal("scaling", old)
