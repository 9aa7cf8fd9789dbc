"""A real etcd for tests, on loopback or on one of `tests.namespaces`' hosts.

    with Etcd(folder, host) as etcd:  # or the `etcd` fixture: etcd(host)
        job.add_node(1, "--join", etcd.url("name"))
        etcd.kill()
        etcd.start()  # at the same address, with its data unless wipe=True

It is killed when the thread that started it ends, so even a killed test leaves none behind.
"""

import base64
import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys

from tests.jobs import until

_POST = """
import sys, urllib.request
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
print(opener.open(sys.argv[1], sys.argv[2].encode(), 10).read().decode())
"""


def why_unavailable():
    for tool, package in {"etcd": "etcd-server", "setpriv": "util-linux"}.items():
        if shutil.which(tool) is None:
            return f"these tests need `{tool}`, from {package}"
    return None


class Etcd:
    """It listens at `ip`, which is by default the host's. `flags` may change between starts."""

    def __init__(self, folder, host=None, ip=None):
        self._folder, self._prefix = folder, host.prefix if host else []
        self._stack, self._process = contextlib.ExitStack(), None
        self.port, self._peer_port = self._reserve_port(), self._reserve_port()
        ip = ip or (host.address if host else "127.0.0.1")
        self.address = f"[{ip}]:{self.port}" if ":" in ip else f"{ip}:{self.port}"
        self.flags = []

    def __enter__(self):
        self._folder.mkdir(parents=True, exist_ok=True)
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()
        self._stack.close()

    def url(self, name="job"):
        return f"etcd://{self.address}/{name}"

    def start(self, wipe=False):
        """Returns once it serves."""
        data, log = self._folder / "data", self._folder / "log"
        if wipe:
            shutil.rmtree(data)
        clients = f"{'https' if '--cert-file' in self.flags else 'http'}://{self.address}"
        peers = f"http://127.0.0.1:{self._peer_port}"
        command = [
            *(*self._prefix, "setpriv", "--pdeathsig", "KILL", "etcd", "--data-dir", data),
            *("--listen-client-urls", clients, "--advertise-client-urls", clients),
            *("--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers),
            *("--initial-cluster", f"default={peers}", "--bcrypt-cost", "4"),
            *("--heartbeat-interval", "20", "--election-timeout", "100", *self.flags),
        ]
        environment = {"PATH": os.environ["PATH"], "ETCD_UNSUPPORTED_ARCH": "arm64"}
        with open(log, "w") as output:
            self._process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        serving = re.compile(r"serving (insecure )?client")
        until(lambda: self._process.poll() is not None or serving.search(log.read_text()), "etcd")
        assert self._process.poll() is None, log.read_text()

    def kill(self):
        self._process.kill()
        self._process.wait()

    def send_signal(self, number):
        self._process.send_signal(number)

    def post(self, path, **request):
        """One call of its JSON interface, as in `post("auth/enable")`, without TLS or password."""
        url = f"http://{self.address}/v3/{path}"
        command = [*self._prefix, sys.executable, "-IS", "-c", _POST, url, json.dumps(request)]
        return json.loads(subprocess.check_output(command))

    def contents(self):
        """All keys, with their values."""
        pairs = self.post("kv/range", key="AA==", range_end="AA==").get("kvs", [])
        return {base64.b64decode(p["key"]).decode(): base64.b64decode(p["value"]) for p in pairs}

    def _reserve_port(self):
        reserved = self._stack.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        return reserved.getsockname()[1]
