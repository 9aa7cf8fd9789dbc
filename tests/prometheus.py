"""A real Prometheus for tests, on loopback. It is killed when the thread that started it ends."""

import json
import shutil
import socket
import subprocess
import urllib.parse
import urllib.request

from tests.jobs import until


def why_unavailable():
    tools = {"prometheus": "prometheus", "promtool": "prometheus", "setpriv": "util-linux"}
    for tool, package in tools.items():
        if shutil.which(tool) is None:
            return f"this test needs `{tool}`, from {package}"
    return None


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as page:
        return page.read().decode()


class Prometheus:
    def __init__(self, folder, target):
        self._folder, self._target = folder, target

    def __enter__(self):
        self._folder.mkdir()
        scrape = {"job_name": "actorcomm", "static_configs": [{"targets": [self._target]}]}
        config, log = self._folder / "config.yml", self._folder / "log"
        # A scrape must end within the interval, even on a busy machine.
        config.write_text(json.dumps({"scrape_configs": [scrape | {"scrape_interval": "2s"}]}))
        with socket.socket() as reserved, open(log, "w") as output:
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
            self._address = f"127.0.0.1:{reserved.getsockname()[1]}"
            command = [
                *("setpriv", "--pdeathsig", "KILL", "prometheus", f"--config.file={config}"),
                f"--storage.tsdb.path={self._folder / 'data'}",
                f"--web.listen-address={self._address}",
            ]
            self._process = subprocess.Popen(command, stdout=output, stderr=output)
            until(lambda: self._process.poll() is not None or "is ready" in log.read_text())
        assert self._process.poll() is None, log.read_text()
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()

    def query(self, expression, by="rank"):
        """The value of each series, by one of its labels."""
        url = f"http://{self._address}/api/v1/query?query={urllib.parse.quote(expression)}"
        found = json.loads(fetch(url))["data"]["result"]
        return {each["metric"].get(by): float(each["value"][1]) for each in found}
