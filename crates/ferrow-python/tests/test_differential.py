"""Generated programs get the same rows with `ferrow.cached` as without it, whatever is changed.

`DIFFERENTIAL_SEEDS=300` tries more programs, and `DIFFERENTIAL_SEEDS=100:110` those ten. A test
that fails leaves its program in its `tmp_path`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from generated_programs import ROWS, Program

SEEDS = range(*map(int, os.environ.get("DIFFERENTIAL_SEEDS", "14").split(":")))


@pytest.fixture(scope="module")
def runner():
    # Python takes a module that is edited within a second, and keeps its size, for unchanged.
    environment = {name: it for name, it in os.environ.items() if not name.startswith("FERROW_")}
    environment |= {"PYTHONDONTWRITEBYTECODE": "1", "OMP_NUM_THREADS": "1"}
    start = f"import sys; sys.path[0] = {str(Path(__file__).parent)!r}; import generated_runs"
    line, pipe = [sys.executable, "-c", f"{start}; generated_runs.serve()"], subprocess.PIPE
    with subprocess.Popen(line, stdin=pipe, stdout=pipe, text=True, env=environment) as process:
        yield process


class Trial:
    """A program, and its runs so far."""

    def __init__(self, seed, folder, runner):
        self.program = Program(seed, folder / "program")
        self.random, self._folder, self._runner = self.program.random, folder, runner
        print(self.program.shape, self.program.peeks, *self.program.steps, sep="\n")

    def epoch(self, rows=ROWS, change="", start=None):
        workers = 2 if start or self.random.random() < 0.25 else 0
        ids = self.random.sample(range(ROWS), rows)
        return {"ids": ids, "change": change, "workers": workers, "start": start or "fork"}

    def compare(self, *epochs, compared=None):
        """Runs it with and without the cache, and gives the cache's state before and after."""
        run = {"epochs": epochs, "seed": self.random.randrange(3), "peeks": self.program.peeks}
        print("run", [it.value for it in self.program.steps], self.program.noise, run)
        plain, cached = (self._run(run | {"is_cached": it}) for it in (False, True))
        print(cached["caches"], cached["explanation"])
        assert cached["epochs"][:compared] == plain["epochs"][:compared]
        return cached["caches"]

    def _run(self, run):
        self.program.write()
        report, log = self._folder / "report", self._folder / "log"
        own = {name: it for name, it in os.environ.items() if name.startswith("FERROW_")}
        run |= {"folder": str(self.program.folder), "report": str(report), "log": str(log)}
        run |= {"variables": self.program.variables() | own}
        print(json.dumps(run), file=self._runner.stdin, flush=True)
        assert self._runner.stdout.readline() == "0\n", log.read_text()
        return json.loads(report.read_text())

    def assert_warm(self, filled):
        before, after = self.compare(self.epoch())
        if self.program.must_be_warm:
            assert before == after == filled and filled[1] == ROWS


@pytest.mark.parametrize("seed", SEEDS)
def test_a_program_gets_its_own_rows_through_changes_and_is_warm_without(seed, tmp_path, runner):
    trial = Trial(seed, tmp_path, runner)
    program, choose = trial.program, trial.random
    _, filled = trial.compare(trial.epoch(choose.randrange(ROWS)), trial.epoch())
    if seed % 2:
        trial.assert_warm(filled)
    program.noise += 1
    trial.assert_warm(filled)

    # One at a time, since a change that is noticed would hide one that is not.
    for placed in choose.sample(program.repeatable, 4):
        program.change(placed)
        trial.compare(trial.epoch())

    change, edits_file = program.change_after_wrapping()
    if choose.random() < 0.5:
        program.change(choose.choice(program.repeatable))
    epochs = trial.epoch(choose.choice([0, ROWS // 2, ROWS])), trial.epoch(change=change)
    # Within a run a row is computed once, whatever becomes of its files.
    trial.compare(*epochs, compared=1 if edits_file else 2)
    trial.compare(trial.epoch())


@pytest.mark.parametrize("seed", SEEDS[::10])
def test_workers_that_import_the_program_anew_get_their_own_rows(seed, tmp_path, runner):
    trial = Trial(seed, tmp_path, runner)
    change, edits_file = trial.program.change_after_wrapping()
    start = ("spawn", "forkserver")[seed // 10 % 2]
    first = trial.epoch(ROWS // 2)
    trial.compare(first, trial.epoch(change="" if edits_file else change, start=start))
    trial.compare(trial.epoch())
