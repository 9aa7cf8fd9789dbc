"""The example of a service on two nodes."""

import re
import shutil

from tests.jobs import ROOT, until
from tests.node.trees import site  # noqa: F401

# ruff: noqa: F811


def orders(till):
    return [tuple(map(int, pair)) for pair in re.findall(r"order (\d+) costs (\d+)", till.output)]


def test_the_service_recovers_from_the_death_of_either_node(site):
    folder, port = site.folder / "service", site.jobs.reserve_port()
    shutil.copytree(ROOT / "examples/service", folder)
    for file in folder.glob("*.toml"):
        text = file.read_text()
        assert ":29510" in text
        file.write_text(text.replace(":29510", f":{port}").replace("0.5", "0.05"))

    def start(name):
        return site.job.command("node", folder / f"{name}.toml")

    till, shop = start("till"), start("shop")
    until(lambda: len(orders(till)) >= 3, "the first orders")
    shop.kill()
    till.await_output(r"(?s)costs.*store is down")
    before, shop = len(orders(till)), start("shop")
    until(lambda: len(orders(till)) >= before + 3, "orders at the new shop")
    till.kill()
    till.wait()
    numbers = range(1, len(orders(till)) + 1)
    assert orders(till) == [(number, 250 * (1 + number % 3)) for number in numbers]

    till = start("till")
    until(lambda: len(orders(till)) >= 3, "orders from the new till")
    for node in till, shop:
        node.terminate()
        assert node.exit_code() == 0, node.output
        assert "Traceback" not in node.output
