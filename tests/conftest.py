import pytest

from tests.jobs import Launcher


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=24, help="rounds of the random kill test")
    parser.addoption("--kill-seed", type=int, default=0, help="its seed")


@pytest.fixture(autouse=True)
def private_config(tmp_path_factory, monkeypatch):
    """Tests keep their secret apart from the user's."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "config"))
    monkeypatch.delenv("ACTORCOMM_SECRET", raising=False)


@pytest.fixture
def jobs(tmp_path):
    with Launcher(tmp_path) as launcher:
        yield launcher
