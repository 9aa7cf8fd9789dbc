"""The benchmarks of compression, at a size that shows only that they work."""

import gzip
import json
import subprocess
import sys

import numpy as np
import pytest

from tests.cli.plotted import texts_in
from tests.jobs import ROOT


def test_each_case_has_a_rival_and_each_codec_its_figures(jobs, tmp_path):
    pytest.importorskip("torch")
    plot = tmp_path / "plot.svg"
    job = jobs.command(
        "bench", "codecs", "--size", "256KiB", "--rounds", 1, "--json", "--plot", plot
    )
    assert job.exit_code() == 0, job.output
    figures = json.loads(job.output)
    assert [row["rival"] for row in figures["contests"]] == [
        "torch.topk",
        "one copy",
        "torch's hook",
    ]
    by_codec = {row["codec"]: row for row in figures["codecs"]}
    assert by_codec["quantize:bits=8"]["ratio"] == pytest.approx(3.94, abs=0.01)
    assert 0 < by_codec["fp16"]["error"] < by_codec["bf16"]["error"] < by_codec["onebit"]["error"]
    assert {"onebit", "beside torch.topk", "decode"} <= {*texts_in(plot)}


def test_the_training_benchmark_gives_a_table_and_a_plot(network, tmp_path):
    rng = np.random.default_rng(0)
    labels, patterns = rng.integers(10, size=512, dtype="B"), rng.integers(256, size=(10, 784))
    for part in ("train", "t10k"):
        for kind, header, data in (("labels", 8, labels), ("images", 16, patterns[labels])):
            content = gzip.compress(bytes(header) + data.astype("B").tobytes(), 1)
            (tmp_path / f"{part}-{kind}-ubyte.gz").write_bytes(content)
    options = ["--data", tmp_path, "--plot", tmp_path / "plot.png", "--rate", 1000, "--steps", 20]
    command = [sys.executable, "-m", "benchmarks.fashion", *options, "--codec", "quantize"]
    output = subprocess.check_output([*map(str, command)], cwd=ROOT, text=True)
    dense, quantized = (line.split(" | ") for line in output.splitlines()[2:4])
    assert (dense[3], quantized[0], quantized[3]) == ("100.00", "| quantize:bits=8", "100.00")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
