import numpy as np
import pytest

from actorcomm.testing import Link, Network, simulate

SIZE, RANKS = 200_000, 4
DENSE_BYTES = 4 * SIZE * 2 * (RANKS - 1) / RANKS
KINDS = {
    "noise": lambda rng: rng.normal(size=SIZE),
    "spikes": lambda rng: rng.normal(size=SIZE) * np.where(rng.random(SIZE) < 0.005, 1000, 1),
    "few rows": lambda rng: rng.normal(size=SIZE) * (rng.random(SIZE // 400) < 0.01).repeat(400),
}


def outcome(codec, kinds, bytes_per_s=1e6, scale=1, dtype=np.float32):
    """The ratio on the wire, and the result's relative error."""
    rngs = map(np.random.default_rng, range(RANKS))
    given = dtype([KINDS[kind](rng) * scale for kind, rng in zip(kinds, rngs, strict=True)])

    def job(comm):
        call = comm.all_reduce(given[comm.rank], codec=codec, algorithm="ring")
        return call.wait(), call.bytes_sent

    network = Network(between=Link(1e-4, bytes_per_s))
    totals, sent = zip(*simulate(job, [1] * RANKS, network=network).values.values(), strict=True)
    assert len({total.tobytes() for total in totals}) == 1
    exact = given.sum(axis=0, dtype=float)
    return DENSE_BYTES / np.mean(sent), np.linalg.norm(totals[0] - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("ratio", [3, 10, 200])
@pytest.mark.parametrize("kind", KINDS)
def test_it_meets_a_ratio(kind, ratio):
    assert 0.95 * ratio <= outcome(f"adaptive:ratio={ratio}", [kind] * RANKS)[0] <= 1.5 * ratio


def test_at_a_ratio_it_picks_the_codec_that_suits_the_data():
    for kind, better, worse in [
        ("noise", "quantize:bits=3", "topk:fraction=0.025"),
        ("spikes", "topk:fraction=0.025", "quantize:bits=3"),
    ]:
        ours, best, other = (outcome(c, [kind] * RANKS)[1] for c in ("adaptive", better, worse))
        assert ours == best < other


@pytest.mark.parametrize("error", [0.004, 0.05, 0.3])
@pytest.mark.parametrize("kinds", [["noise"] * 4, ["spikes"] * 4, ["noise", "spikes"] * 2], ids=str)
def test_it_meets_an_error_with_few_bytes_even_if_the_ranks_data_differ(kinds, error):
    ratio, got = outcome(f"adaptive:error={error}", kinds)
    assert got <= 1.1 * error
    assert ratio > {0.004: 1.9, 0.05: 4.4, 0.3: 7}[error]


def test_no_rare_row_escapes_the_estimate():
    ratio, got = outcome("adaptive:error=0.01", ["few rows"] * RANKS)
    assert got <= 0.01
    assert ratio > 5


def test_a_ratio_is_of_the_tensors_own_type():
    ratio, _ = outcome("adaptive:ratio=3", ["noise"] * RANKS, dtype=np.float16)
    assert 3 <= ratio / 2 <= 4


def test_the_loss_scale_changes_no_choice():
    plain, scaled = (outcome("adaptive:error=0.1", ["noise"] * 4, scale=s) for s in (1, 65536))
    assert plain == scaled


@pytest.mark.parametrize(
    ("codec", "bytes_per_s"), [("adaptive", 1e12), ("adaptive:error=1e-4", 1e6)]
)
def test_it_sends_everything_where_that_is_faster_or_nothing_else_will_do(codec, bytes_per_s):
    ratio, error = outcome(codec, ["noise"] * RANKS, bytes_per_s)
    assert (ratio, error) == (pytest.approx(1, rel=0.01), pytest.approx(0, abs=1e-6))
