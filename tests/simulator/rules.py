"""Finds a schedule that breaks a promise once a rule of `rules.toml` is taken out."""

import re
import tomllib
from pathlib import Path

import pytest

from tests.simulator import mutation
from tests.simulator.promises import Broken
from tests.simulator.scenarios import SCENARIOS
from tests.simulator.world import CLIMATES, play

PATH = Path(__file__).with_name("rules.toml")
RULES = tomllib.loads(PATH.read_text())
MAX_TRIES, MAX_SCENARIO_TRIES = 4000, 60


def player(rule):
    return SCENARIOS.get(rule["where"], play)


def find_seed(rule):
    """None if there is none. An error in the real code is no broken promise, and does not count."""
    if rule["where"] in SCENARIOS:
        seeds = range(MAX_SCENARIO_TRIES)
    else:
        first = [climate.name for climate in CLIMATES].index(rule["where"])
        seeds = range(first, MAX_TRIES * len(CLIMATES), len(CLIMATES))
    with pytest.MonkeyPatch.context() as monkeypatch:
        mutation.apply(monkeypatch, rule["edits"])
        for seed in (rule["seed"], *seeds):
            try:
                player(rule)(seed)
            except Exception as error:
                if isinstance(error, Broken) and error.promise in rule["breaks"]:
                    return seed
    return None


def pin(names):
    """Write the seeds that are found into the file. True if a rule has none."""
    missing = False
    for name in names or RULES:
        print(f"{name}: {(seed := find_seed(RULES[name]))}", flush=True)
        missing |= seed is None
        if seed is not None:
            place = rf'(?<="{re.escape(name)}"\]\nseed = )\d+'
            PATH.write_text(re.sub(place, str(seed), PATH.read_text()))
    return missing
