import pytest

import actorcomm as ac
from actorcomm.compression import Quantize, TopK
from actorcomm.compression.parse import FORMS, as_codec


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
        ("FP16:feedback=True", "fp16"),
        ("quantize", "quantize:bits=8"),
        ("quantize:stochastic=true,bits=4,block=256", "quantize:bits=4,stochastic=true"),
        (Quantize(block="layer", warmup=5), "quantize:bits=8,block=layer,warmup=5"),
        ("threshold:value=1", "threshold:value=1.0"),
        ("powersgd:feedback=false", "powersgd:rank=2,feedback=false"),
        ("adaptive", "adaptive:ratio=10.0"),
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
        ("topk:k=1,k=2", "sets k twice"),
        ("fp16:bits=3", "fp16 takes NAME=VALUE for warmup, feedback"),
        ("quantize:bits=9", "bits must be at most 8"),
        ("quantize:bits=0", "bits must be a whole number"),
        ("quantize:block=100", "multiple of 8"),
        ("onebit:block=tensor", "block must be 'layer'"),
        ("quantize:stochastic=1", "stochastic must be true or false"),
        ("bf16:feedback=no", "feedback must be true or false"),
        ("bf16:warmup=-1", "warmup must be a whole number"),
        ("threshold:value=0", "value must be a number, above 0"),
        ("threshold:value=inf", "must be finite"),
        ("powersgd:rank=0", "rank must be a whole number"),
        ("adaptive:ratio=0.1", "ratio must be a number, 1 or more"),
        ("adaptive:error=2", "error must be at most 1"),
        ("adaptive:ratio=2,error=0.1", "not both"),
    ],
)
def test_a_bad_setting_is_explained(codec, cause):
    with pytest.raises(ac.InvalidArgument, match=cause) as caught:
        as_codec(codec)
    assert all(repr(form) in str(caught.value) for form in FORMS)


@pytest.mark.parametrize("form", FORMS)
def test_each_listed_form_is_valid_and_its_name_means_the_same(form):
    assert as_codec(str(as_codec(form))) == as_codec(form)
