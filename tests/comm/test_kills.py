"""SIGKILL at random moments inside every collective. `make soak` runs 200 rounds of it."""

import pytest

from tests.comm import kills

SETTINGS = {
    "shm": (kills.ALL_KINDS, {}),
    "tcp": (kills.ALL_KINDS, {"transport": "tcp"}),
    "nodes": (0, {"ranks": [2, 1, 1]}),
    "gloo": (0, {"transport": "gloo"}),
}
CASES = [(setting, mode) for setting in SETTINGS for mode in kills.MODES]
CASES.remove(("gloo", "raise"))


@pytest.mark.parametrize(("setting", "on_failure"), CASES)
def test_survivors_agree_and_results_are_exact(jobs, request, setting, on_failure):
    fewest, options = SETTINGS[setting]
    rounds = kills.choose_rounds(request.config, setting, on_failure, fewest)
    if setting == "gloo":  # Each replacement has to import torch.
        rounds = rounds[::2]
    kills.play(jobs, request.config, kills.kill_rounds, setting, rounds, on_failure, **options)
