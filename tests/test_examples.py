"""The torch examples, on small data that the tests make.

Most run as a job of one in this process, which saves importing torch for each.
"""

import argparse
import gzip
import math
import re
import runpy
import sys

import numpy as np
import psutil
import pytest

from actorcomm.testing import simulate
from tests.jobs import ROOT

EXAMPLES = ROOT / "examples"
WORDS = ["north", "south", "east", "west", "up", "down"]


@pytest.fixture
def example(monkeypatch, capsys, tmp_path):
    """`example(name, *arguments)` runs one, and returns what it has printed."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def text(tmp_path):
    """Paragraphs of different lengths, in each of which the words go round in one order."""
    paragraphs = [(WORDS * 6)[start:][:length] for start in range(6) for length in range(15, 25)]
    (path := tmp_path / "text").write_text("\n\n".join(map(" ".join, paragraphs)))
    return path


def figure(pattern, output):
    return float(re.search(rf"{pattern} ([\d.]+)", output)[1])


def test_gpt_learns_a_text_through_a_kill(jobs, text):
    script = [EXAMPLES / "gpt.py", "--text", text, "--steps", 51, "--batch", 2]
    job = jobs.command("run", "-n", 2, "--restarts", 0, *script)
    job.node.await_output(r"step 0 .* ranks 2")
    min(psutil.Process(job.node.pid).children(), key=lambda rank: rank.pid).kill()
    assert job.exit_code() == 0, job.output
    assert re.search(r"step 50 .* ranks 1", job.output)
    assert figure("test loss", job.output) < 3  # It starts at 8.


def test_the_default_text_keeps_its_test_paragraphs_out_of_training():
    train, test = runpy.run_path(str(EXAMPLES / "corpus.py"))["read_paragraphs"](None)
    assert len(train) > 1000
    assert len(test) > 50
    assert not set(train) & set(test)


def test_fashion_learns_and_goes_on_from_its_checkpoint(example, tmp_path):
    rng = np.random.default_rng(0)
    patterns = rng.integers(256, size=(10, 784))
    for part, count in (("train", 640), ("t10k", 100)):
        labels = rng.integers(10, size=count)
        for kind, header, data in (
            ("labels-idx1", 8, labels),
            ("images-idx3", 16, patterns[labels]),
        ):
            content = gzip.compress(bytes(header) + data.astype("B").tobytes(), 1)
            (tmp_path / f"{part}-{kind}-ubyte.gz").write_bytes(content)
    assert "epoch 0  step 4 " in example("fashion.py", "--data", tmp_path, "--epochs", 1)
    output = example("fashion.py", "--data", tmp_path, "--epochs", 4, "--workers", 0)
    assert re.findall(r"step (\d+)", output) == ["9", "14", "19"]
    assert figure("test accuracy", output) > 70  # Guessing gets 10.


@pytest.fixture
def tiny(tmp_path):
    """A GPT-2 for the words. As in the real one's file, its names lack "transformer."."""
    import tokenizers
    import torch
    import transformers

    vocabulary = {word: number for number, word in enumerate(["<end>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.save_pretrained(tmp_path / "tiny")
    sizes = {"vocab_size": len(vocabulary), "n_embd": 32, "n_layer": 1, "n_head": 2}
    dropouts = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    torch.manual_seed(0)
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **dropouts)
    transformers.GPT2Model(config).save_pretrained(tmp_path / "tiny")
    return tmp_path / "tiny"


def test_zero_starts_from_the_files_weights_and_learns_alike_at_stages_0_and_3(
    example, tiny, tmp_path
):
    import transformers

    # Every sample is the same, so the first loss is known.
    sample = " ".join((WORDS * 6)[:32])
    paragraphs = (sample.replace(" ", " " * gap) for gap in range(1, 21))
    (tmp_path / "same").write_text("\n\n".join(paragraphs))
    script = ["zero.py", "--model", tiny, "--text", "same", "--steps", 4]
    whole, sharded = (
        [*map(float, re.findall(r"loss ([\d.]+)", example(*script, *options)))]
        for options in (["--stage", 0], ["--stage", 3, "--offload", "shards"])
    )
    tokens = transformers.AutoTokenizer.from_pretrained(tiny)(sample, return_tensors="pt").input_ids
    first = transformers.AutoModelForCausalLM.from_pretrained(tiny)(tokens, labels=tokens).loss
    assert sharded == pytest.approx(whole, abs=0.002)
    assert sharded[-1] < sharded[0] == pytest.approx(first.item(), abs=0.001)


@pytest.mark.parametrize("split", ["pipeline", "tensor", "expert"])
def test_parallel_learns_a_text_on_two_ranks(example, text, split):
    script = runpy.run_path(str(EXAMPLES / "parallel.py"))
    options = argparse.Namespace(split=split, ways=None, text=text, steps=3)
    for bits in simulate(lambda comm: script["train"](comm, options), 2).values.values():
        assert bits < 6.5  # It starts at 8.


def test_distilgpt2_exports_what_it_has_trained(example, text, tiny):
    import torch
    import transformers

    output = example("distilgpt2.py", "--model", tiny, "--text", text, "--output", "tuned")
    assert figure("after:", output) < 0.95 * figure("before:", output)

    model = transformers.AutoModelForCausalLM.from_pretrained("tuned")
    assert model.lm_head.weight is model.transformer.wte.weight
    # One paragraph at a time needs no padding.
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained("tuned"), []
    for paragraph in text.read_text().split("\n\n")[::20]:
        [tokens] = tokenizer(paragraph + "<end>", return_tensors="pt")["input_ids"]
        scores = model(tokens[None]).logits[0, :-1]
        losses += torch.nn.functional.cross_entropy(scores, tokens[1:], reduction="none").tolist()
    assert math.exp(np.mean(losses)) == pytest.approx(figure("after:", output), abs=0.006)


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("fashion.py --data absent", "apt-get install dataset-fashion-mnist"),
        ("gpt.py --text absent", "a file of UTF-8 text"),
        ("gpt.py --text short", "a file with at least 20"),
    ],
)
def test_bad_data_gets_a_remedy(example, tmp_path, command, remedy):
    (tmp_path / "short").write_text("one paragraph")
    with pytest.raises(SystemExit, match=remedy):
        example(*command.split())
