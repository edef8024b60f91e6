"""A real Prometheus, on loopback. As a script, it unpacks Debian's if the PATH has none."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlencode
from urllib.request import urlopen

ROOT = Path(__file__).parents[2]
UNPACKED = ROOT / "build" / "prometheus"
ALERTS = ROOT / "docs" / "monitoring" / "alerts.yaml"
PROGRAMS = ("prometheus", "promtool")


def find(program):
    return shutil.which(program) or shutil.which(program, path=UNPACKED / "usr" / "bin")


def program(name):
    found = find(name)
    assert found, f"this test needs {name}; `python tests/helpers/prometheus.py` gets it"
    return found


@contextmanager
def scraping(port, rules, folder):
    """Yield a function that answers a query with each series' labels and value."""
    (folder / "rules.yaml").write_text(rules)
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [
            {"job_name": "vllm", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
        ],
    }
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [program("prometheus"), "--config.file=prometheus.yaml", "--storage.tsdb.path=data"]

    def ask(query):
        try:
            with urlopen(f"http://{address}/api/v1/query?{urlencode({'query': query})}") as reply:
                results = json.load(reply)["data"]["result"]
        except OSError as error:
            assert process.poll() is None and getattr(error, "code", 503) == 503, query
            return []  # It is still starting.
        return [(each["metric"], float(each["value"][1])) for each in results]

    with (folder / "prometheus.log").open("wb") as log:
        process = subprocess.Popen(
            [*command, f"--web.listen-address={address}"], cwd=folder, stderr=log
        )
    try:
        yield ask
    finally:
        process.kill()
        process.wait()


def unpack():
    """To install the package would start a server on every address."""
    with TemporaryDirectory() as folder:
        download = ["apt-get", "download", "--quiet", "prometheus"]
        if subprocess.run(download, cwd=folder).returncode and os.geteuid() == 0:
            subprocess.run(["apt-get", "update", "--quiet"])
            subprocess.run(download, cwd=folder)
        UNPACKED.mkdir(parents=True, exist_ok=True)
        for package in Path(folder).glob("*.deb"):
            subprocess.run(["dpkg", "--extract", package, UNPACKED])


if __name__ == "__main__":
    if not all(map(find, PROGRAMS)) and shutil.which("apt-get"):
        unpack()
    if not all(map(find, PROGRAMS)):
        sys.exit("The tests need prometheus and promtool. Put them on the PATH.")
