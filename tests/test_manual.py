"""The manual's examples and the example programs, run as a user would run them."""

import re
import subprocess
import sys

import pytest

from tests.jobs import ROOT

INDEX = ROOT / "docs/README.md"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S), 1)
}
DIFF_AROUND = """
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

for code in ({ddp!r}, {ours!r}):
    inputs, model, loss_fn = torch.randn(2048, 1), torch.nn.Linear(1, 1), torch.nn.MSELoss()
    dataset, optimizer = TensorDataset(inputs, 3 * inputs), torch.optim.SGD(model.parameters(), 0.2)
    exec(code)
    assert abs(next(model.parameters()).item() - 3) < 0.01
"""


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(jobs, doubled, tmp_path, name):
    script = tmp_path / "example.py"
    script.write_text(EXAMPLES[name])
    environment = doubled(3) if "import cupy" in EXAMPLES[name] else None
    job = jobs.command("run", "-n", 3, "--restarts", 0, script, environment=environment)
    assert job.exit_code() == 0, job.output
    assert "Warning" not in job.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        text = linked.read_text(errors="replace")  # It may be a picture.
        headings = [re.sub(r"[^\w -]", "", each) for each in re.findall(r"^#+ (.*)", text, re.M)]
        assert not heading or heading in [each.lower().replace(" ", "-") for each in headings]


def test_the_index_lists_every_page():
    listed = set(re.findall(r"\]\(([\w-]+\.md)\)", INDEX.read_text()))
    assert {page.name for page in INDEX.parent.glob("*.md")} - listed == {INDEX.name}


def test_both_sides_of_the_readmes_diff_train_the_model(jobs, tmp_path):
    lines = re.search(r"```diff\n(.*?)```", PAGES[0].read_text(), re.S)[1].splitlines()
    ddp, ours = ("\n".join(line[1:] for line in lines if line[0] == side) for side in "-+")
    (script := tmp_path / "both.py").write_text(DIFF_AROUND.format(ddp=ddp, ours=ours))
    job = jobs.command("run", "-n", 1, script, environment={"GLOO_SOCKET_IFNAME": "lo"})
    assert job.exit_code() == 0, job.output


def test_digits_reaches_its_accuracy_with_compression(jobs):
    job = jobs.command("run", "-n", 2, ROOT / "examples/digits.py", "--codec", "topk:fraction=0.1")
    assert job.exit_code() == 0, job.output
    assert "epoch 30/30" in job.output
    assert float(re.search(r"\[0\] test accuracy ([\d.]+)%", job.output)[1]) >= 95


def test_the_demo_survives_its_kill():
    command = [sys.executable, ROOT / "examples/demo.py"]
    output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    assert "[node] rank 0 was killed by SIGKILL" in output
    assert re.search(r"replacement joined at step +\d+", output)
    assert re.search(r"samples lost, repeated +0, 0\n", output)
    assert float(re.search(r"test accuracy +([\d.]+)%", output)[1]) >= 95
    assert float(re.search(r"difference in a weight +(\S+),", output)[1]) < 1e-9
