"""The server that starts by itself, and what a program sees when it fails."""

import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from conftest import command

import ferrow
from ferrow import _native


def python(code, **options):
    pipes = {name: subprocess.PIPE for name in ["stdin", "stdout", "stderr"]}
    line = [sys.executable, "-c", f"import ferrow\n{code}"]
    return subprocess.Popen(line, text=True, **pipes, **options)


def server_of(cache):
    return cache.stats()["servers"][0]


def start_on_tcp():
    said = command("cache", "start", "--listen=tcp://127.0.0.1:0", "--idle-timeout=2m").stderr
    return next(word for word in said.split() if word.startswith("tcp://"))


def await_exit(pid):
    deadline = time.monotonic() + 60
    with suppress(FileNotFoundError, ProcessLookupError):
        while Path(f"/proc/{pid}/cmdline").read_bytes():
            assert time.monotonic() < deadline
            time.sleep(0.01)


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_eight_racing_programs_start_one_server_which_outlives_them():
    code = "print(flush=True); id = int(input()); ferrow.Cache('rows').put(id, 'warm')"
    programs = [python(code) for _ in range(8)]
    for program in programs:
        program.stdout.readline()
    for id, program in enumerate(programs):
        print(id, file=program.stdin, flush=True)
    said = "".join(program.communicate(timeout=60)[1] for program in programs)

    cache = ferrow.Cache("rows")
    assert cache.get_batch(range(8)) == ["warm"] * 8
    assert said.count("\n") == 1
    assert f"process {server_of(cache)['pid']}" in said
    assert "after 2m" in said and "`ferrow cache stop`" in said


def test_the_server_keeps_no_pipe_of_its_starters_open():
    ours, theirs = os.pipe()
    python("ferrow.Cache('rows')", pass_fds=[theirs]).communicate(timeout=60)
    os.close(theirs)
    assert select.select([ours], [], [], 0)[0]
    command("cache", "info")


def test_the_server_exits_when_idle(monkeypatch):
    monkeypatch.setenv("FERROW_IDLE_TIMEOUT", "3s")
    await_exit(server_of(ferrow.Cache("rows"))["pid"])


def test_a_killed_server_leaves_its_rows_readable_and_nothing_to_clean_up():
    cache = ferrow.Cache("rows")
    cache.put(0, "kept")
    assert cache.get(0) == "kept"
    os.kill(pid := server_of(cache)["pid"], signal.SIGKILL)
    await_exit(pid)
    assert cache.get(0) == "kept"
    with pytest.raises(ferrow.ServerGone):
        cache.put(1, "lost")
    assert len(ferrow.Cache("rows")) == 0


def test_a_full_server_says_so_and_keeps_what_fitted(monkeypatch):
    monkeypatch.setenv("FERROW_MEMORY", " 8 MiB ")
    cache, rows = ferrow.Cache("rows"), np.ones((200, 100_000), np.uint8)
    with pytest.raises(ferrow.CacheFull, match=r"8\S* MiB.*FERROW_MEMORY"):
        cache.put_batch(range(200), rows)
    assert 0 < len(cache) < 200 and cache.get(0).all()


def test_spilled_rows_outlive_the_server(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FERROW_SPILL_DIR", "~/my spill")
    monkeypatch.setenv("FERROW_MEMORY", "8MiB")
    rows = np.random.default_rng(0).integers(0, 256, (200, 100_000), np.uint8)
    ferrow.Cache("rows").put_batch(range(200), rows)
    command("cache", "stop")
    assert (tmp_path / "my spill").is_dir()
    assert (ferrow.Cache("rows").get_batch(range(200)) == rows).all()


def test_a_running_server_takes_more_room_and_a_line_says_what_is_in_force(
    monkeypatch, tmp_path, capsys
):
    monkeypatch.setenv("FERROW_MEMORY", "8MiB")
    cache, rows = ferrow.Cache("rows"), np.ones((200, 100_000), np.uint8)
    with pytest.raises(ferrow.CacheFull):
        cache.put_batch(range(200), rows)
    capsys.readouterr()

    def said_with(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"FERROW_{name}", value)
        ferrow.Cache("rows")
        return capsys.readouterr().err

    assert said_with(MEMORY="8 MiB") == ""
    assert "now has a memory budget of 12" in said_with(MEMORY="12MiB")
    assert "FERROW_MEMORY is 9" in said_with(MEMORY="9MiB") and said_with() == ""
    assert "disk budget of 16" in said_with(MEMORY="12MiB", SPILL_DIR=str(tmp_path), DISK="16MiB")
    with pytest.raises(ferrow.CacheFull, match="FERROW_DISK"):
        cache.put_batch(range(200), rows)
    said_with(DISK="1GiB")
    cache.put_batch(range(200), rows)
    command("cache", "stop")
    assert ferrow.Cache("rows").get_batch(range(200)).all()


def test_a_program_opens_more_caches_than_it_may_open_files():
    ferrow.Cache("starts the server")
    code = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
caches = [ferrow.Cache(str(id)) for id in range(300)]
for id, cache in enumerate(caches):
    cache.put(0, id)
print(sum(cache.get(0) for cache in caches))
"""
    assert python(code).communicate(timeout=60) == (f"{sum(range(300))}\n", "")


def test_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setenv("FERROW_MEMORY", "plenty")
    with pytest.raises(ValueError, match=r"'plenty'.*FERROW_MEMORY"):
        ferrow.Cache("rows")


def test_a_named_server_is_never_started(monkeypatch, own_server):
    monkeypatch.setenv("FERROW_SERVER", f"unix://{own_server}/cache.sock")
    with pytest.raises(ferrow.ServerGone, match=r"cache\.sock"):
        ferrow.Cache("rows")


def test_a_server_over_tcp_needs_its_secret(monkeypatch):
    secret = "a long and random text"
    monkeypatch.setenv("FERROW_SECRET", secret)
    address = start_on_tcp()
    rows = np.arange(3 << 20).reshape(3, -1)
    ferrow.Cache("rows", server=address).put_batch(range(3), rows)

    monkeypatch.delenv("FERROW_SECRET")
    cache = ferrow.Cache("rows", server=address, secret=secret)
    assert (cache.get_batch([2, 0]) == rows[[2, 0]]).all() and (cache.view(1) == rows[1]).all()
    with pytest.raises(ferrow.CacheError, match="secret"):
        ferrow.Cache("rows", server=address)


def test_a_pool_spreads_its_rows_and_names_a_member_that_is_lost(monkeypatch, own_server):
    monkeypatch.setenv("FERROW_SECRET", "a long and random text")
    near = start_on_tcp()
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("FERROW_DIR", f"{own_server}/far")
        far = start_on_tcp()
    monkeypatch.setenv("FERROW_SERVER", f"{near}, {far}")
    cache, rows = ferrow.Cache("rows"), np.arange(4000).reshape(1000, 4)
    cache.put_batch(range(1000), rows)
    loaded = _native.Caches("loaded").build("", lambda: rows)
    cache.prefetch(range(999, 0, -3))
    assert (cache.get_batch(range(999, 0, -3)) == rows[999:0:-3]).all()
    assert (pickle.loads(pickle.dumps(cache)).get_batch(range(1000)) == rows).all()
    assert [member["memory_bytes"] > 0 for member in cache.stats()["servers"]] == [True, True]

    command("cache", "stop", "--server", far)
    problems = {member["address"]: member["error"] for member in cache.stats()["servers"]}
    assert problems[near] is None and far in problems[far]
    assert 0 < len(cache) < len(loaded) == 1000
    with pytest.raises(ferrow.ServerGone, match=far):
        loaded.get_batch(range(1000))
    with pytest.raises(ferrow.ServerGone, match=far):
        cache.put_batch(range(1000, 2000), rows)
    with pytest.raises(ferrow.ServerGone, match="give_up_lost_members"):
        cache.drop()
    cache.drop(give_up_lost_members=True)


@pytest.mark.parametrize(
    "wait",
    [len, lambda cache: cache.put(1, np.ones(8 << 20)), lambda _: ferrow.Cache("other")],
    ids=["asking", "putting", "connecting"],
)
def test_ctrl_c_ends_a_wait_during_which_other_threads_run(wait):
    cache = ferrow.Cache("rows")
    ctrl_c = threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT])
    with frozen(server_of(cache)["pid"]), pytest.raises(KeyboardInterrupt) as raised:
        ctrl_c.start()
        wait(cache)
    assert raised.value.__context__ is None, "the wait ran out first"
    cache.put(2, np.ones(1 << 20))
    assert cache.get(2).all()


def test_the_command_runs_itself_again_from_any_directory(monkeypatch, tmp_path):
    (tmp_path / "signal.py").write_text("raise SystemExit('the wrong module')")
    module = [sys.executable, "-m", "ferrow", "--version"]
    assert subprocess.check_output(module, text=True) == f"ferrow {ferrow.__version__}\n"
    monkeypatch.chdir(tmp_path)
    assert command("run", "-n", "2", "echo", "ran").stdout.count("ran") == 2
    assert command("no-such-command", check=False).returncode == 2
