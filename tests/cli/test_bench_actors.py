"""The benchmark of actors runs, and notices wrong answers. No test asserts a speed."""

import json

import pytest
from typer.testing import CliRunner

import actorcomm as ac
from actorcomm.cli.bench import turns
from actorcomm.cli.bench.actors import bare, measure
from actorcomm.cli.bench.actors.work import Driver
from actorcomm.cli.commands import app
from tests.cli.plotted import texts_in


def test_every_figure_is_there(monkeypatch, tmp_path):
    monkeypatch.setattr(turns, "TURN_S", 0)
    line = "bench actors --peers none --rounds 1 --crowd 500 --flood 0 --json"
    line += f" --plot {tmp_path}/plot.svg"
    figures = json.loads(CliRunner().invoke(app, line.split(), catch_exceptions=False).stdout)
    rates = figures["rates"]
    assert f"{rates[0]['per_second']:,.0f}" in texts_in(tmp_path / "plot.svg")
    assert [rate["library"] for rate in rates] == ["actorcomm", "bare mailbox"] * 2 + [
        "actorcomm"
    ] * 2
    for ours, theirs in (rates[:2], rates[2:4]):
        assert theirs["our_speedup"] == pytest.approx(ours["per_second"] / theirs["per_second"])
    assert 0 < 500 * figures["crowd"]["bytes_per_actor"] < figures["crowd"]["bytes"]
    assert [len(figures["floods"][place]["bytes"]) for place in ("local", "remote")] == [10, 10]


@pytest.mark.parametrize("way", ["calls", "casts", "pipelined"])
async def test_a_lost_message_is_noticed(way):
    async def lose_a_call(number):
        return 8 if number == 7 else await sound.call(number)

    async with bare.local() as sound:
        lossy = Driver(lose_a_call, lambda number: number == 7 or sound.cast(number))
        assert await getattr(sound, way)(range(1, 1500))
        assert not await getattr(lossy, way)(range(1, 1500))


def test_a_missing_peer_is_an_error_only_if_it_was_named(monkeypatch, capsys):
    monkeypatch.setattr(measure, "find_spec", lambda name: name == "pykka")
    assert measure.choose_peers(None) == ["pykka"]
    assert "xoscar is not installed" in capsys.readouterr().err
    with pytest.raises(ac.InvalidArgument, match=r"xoscar is not installed.*\[bench\]"):
        measure.choose_peers("xoscar")
