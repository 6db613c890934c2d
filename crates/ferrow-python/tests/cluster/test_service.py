"""The sample systemd unit, whose settings this file acts out as systemd would."""

import configparser
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

UNIT = Path(__file__).parents[4] / "examples/ferrow-cache.service"
CLIENT = """
import os, sys, ferrow

assert os.getpid() == 1
cache = ferrow.Cache("rows")
for id, _ in enumerate(sys.stdin):
    cache.put(id, id * 10)
    print([cache.get(it) for it in range(id + 1)], flush=True)
"""


def unit_in(sockets, spill):
    text = UNIT.read_text().replace("/usr/local/bin/ferrow", shutil.which("ferrow"))
    text = text.replace("/run/ferrow", str(sockets)).replace("/var/cache/ferrow", str(spill))
    return text.replace("--group ferrow", f"--group {os.getgid()}")


@contextmanager
def running(text, sockets):
    unit = configparser.ConfigParser()
    unit.read_string(text)
    service = unit["Service"]
    sockets.mkdir(int(service["RuntimeDirectoryMode"], 8), exist_ok=True)
    line = ["env", "--ignore-environment", service["Environment"], *service["ExecStart"].split()]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any(said.startswith("ready") for said in server.stderr)
            yield
        finally:
            server.terminate()
    assert server.returncode == 0
    if not service.getboolean("RuntimeDirectoryPreserve", False):
        shutil.rmtree(sockets)


def test_systemd_finds_no_fault_with_it(tmp_path):
    (tmp_path / UNIT.name).write_text(unit_in(tmp_path, tmp_path))
    line = ["systemd-analyze", "verify", tmp_path / UNIT.name]
    # It only warns of a setting that it does not know.
    assert UNIT.name not in subprocess.run(line, capture_output=True, text=True, check=True).stderr


def test_a_container_goes_on_through_a_restart(own_server, tmp_path):
    sockets, inside = Path(own_server, "run"), Path(own_server, "inside")
    unit = unit_in(sockets, tmp_path / "spill")
    inside.mkdir()
    mounts = f"mount --bind {sockets} {inside} && mount -t tmpfs shm /dev/shm"
    container = ["unshare", "--mount", "--pid", "--ipc", "--net", "--mount-proc", "--kill-child"]
    container += ["sh", "-c", f'{mounts} && FERROW_DIR={inside} exec "$@"', "sh"]

    def rows():
        print(file=client.stdin, flush=True)
        return client.stdout.readline().strip()

    with running(unit, sockets):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        client = subprocess.Popen([*container, sys.executable, "-c", CLIENT], text=True, **pipes)
        assert rows() == "[0]"
    with running(unit, sockets), client:
        assert rows() == "[0, 10]"
    assert client.returncode == 0
