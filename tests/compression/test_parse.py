import pytest

import actorcomm as ac
from actorcomm.compression import TopK
from actorcomm.compression.parse import as_codec


@pytest.mark.parametrize(
    ("codec", "canonical"),
    [
        ("topk", "topk:fraction=0.01"),
        ("topk:", "topk:fraction=0.01"),
        ("topk:fraction=1e-2", "topk:fraction=0.01"),
        ("topk:fraction=1", "topk:fraction=1.0"),
        (" TopK: k = 1000, ", "topk:k=1000"),
        (TopK(k=1000), "topk:k=1000"),
        (TopK(fraction=1e-5), "topk:fraction=1e-05"),
    ],
)
def test_ranks_that_spell_a_codec_differently_agree_on_its_name(codec, canonical):
    assert str(as_codec(codec)) == str(as_codec(canonical)) == canonical


@pytest.mark.parametrize(
    "codec", ["", "zip", "topk:3", "topk:k=", "topk:k=many", "topk:k=1=2", "topk:n=1", TopK, 0.01]
)
def test_anything_else_is_refused_with_the_right_forms(codec):
    with pytest.raises(ac.InvalidArgument, match="'topk:k=1000'") as caught:
        as_codec(codec)
    assert repr(codec) in str(caught.value)


@pytest.mark.parametrize(
    ("codec", "cause"),
    [
        ("topk:k=0", "k must be a whole number"),
        ("topk:k=2.5", "k must be a whole number"),
        ("topk:fraction=nan", "fraction must be a number"),
        ("topk:k=1,fraction=0.5", "not both"),
    ],
)
def test_a_bad_setting_is_explained(codec, cause):
    with pytest.raises(ac.InvalidArgument, match=cause):
        as_codec(codec)
