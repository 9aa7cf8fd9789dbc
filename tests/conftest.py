import contextlib
import gc
import itertools
import os
import signal

import pytest

from tests import namespaces
from tests.absent import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401
from tests.doubles import environment
from tests.etcd import Etcd
from tests.etcd import why_unavailable as why_no_etcd
from tests.gpu import real
from tests.jobs import SEARCH_PATH, Launcher
from tests.prometheus import Prometheus
from tests.prometheus import why_unavailable as why_no_prometheus

# The tests start thousands of short processes, more of them at a time than there are cores.
THRIFT = {
    "OPENBLAS_NUM_THREADS": "1",  # Its threads would spin in each.
    "OMP_WAIT_POLICY": "passive",  # So would torch's, after every operation.
    "NUMPY_MADVISE_HUGEPAGE": "0",  # A virtual machine is slow to find new huge pages.
}


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=16, help="rounds of the random kill test")
    parser.addoption("--kill-seed", type=int, default=0, help="its seed")
    parser.addoption("--repeats", type=int, default=1, help="passes of the conformance test")
    parser.addoption("--schedules", type=int, default=2100, help="that the simulator plays")
    parser.addoption("--huge", action="store_true", help="the largest arrays and jobs")
    parser.addoption("--slurm", action="store_true", help="start a SLURM cluster, as root")
    parser.addoption("--gpu", action="store_true", help="use real GPUs in place of the double")


def pytest_collection():
    gc.set_threshold(20_000)


def pytest_collection_modifyitems(items):
    """Those that ask for more time go first, or the other workers might wait for one at the end."""
    items.sort(key=lambda item: item.get_closest_marker("timeout") is None)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk all of torch, which takes half a second.


@pytest.fixture(autouse=True)
def private_config(tmp_path_factory, monkeypatch):
    """Tests keep their secret apart from the user's."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "config"))
    monkeypatch.delenv("ACTORCOMM_SECRET", raising=False)


def pytest_configure():
    # torch's store looks up the names of loopback addresses, and no test may ask a name server.
    os.environ["RES_OPTIONS"] = "attempts:0"
    os.environ.update(THRIFT, PYTHONPATH=SEARCH_PATH)
    # A shell that runs the tests in the background has this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def jobs(tmp_path):
    with Launcher(tmp_path) as launcher:
        yield launcher


@pytest.fixture
def doubled(tmp_path):
    """`doubled(n)` is the environment in which ranks find that many GPUs of the double's."""
    yield lambda count: environment.gpus(count, tmp_path / "gpus")
    assert not environment.misuses(tmp_path / "gpus")


@pytest.fixture
def gpus(request, doubled):
    """The same, but under --gpu they share the real ones."""
    return real.environment if request.config.getoption("gpu") else doubled


@pytest.fixture
def network():
    """`network(n)` makes n hosts on a bridge, which last until the test ends."""
    if (reason := namespaces.why_unavailable()) is not None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with contextlib.ExitStack() as stack:
        yield lambda count: stack.enter_context(namespaces.network(count))


@pytest.fixture
def etcd(tmp_path, monkeypatch):
    """`etcd(host)` starts a real one, which lasts until the test ends."""
    if (reason := why_no_etcd()) is not None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    for name in [name for name in os.environ if name.startswith("ETCDCTL_")]:
        monkeypatch.delenv(name)
    folders = (tmp_path / f"etcd-{number}" for number in itertools.count())
    with contextlib.ExitStack() as stack:
        yield lambda host=None, ip=None: stack.enter_context(Etcd(next(folders), host, ip))


@pytest.fixture
def prometheus(tmp_path):
    """`prometheus(target)` starts a real one that scrapes it, and lasts until the test ends."""
    if (reason := why_no_prometheus()) is not None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with contextlib.ExitStack() as stack:
        yield lambda target: stack.enter_context(Prometheus(tmp_path / "prometheus", target))
