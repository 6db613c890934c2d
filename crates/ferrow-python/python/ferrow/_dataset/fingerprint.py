"""Names the rows of a pipeline by its code, its state and its probe rows."""

import hashlib
import json
import sys
from typing import NamedTuple

from ferrow._dataset.pipeline import Pipeline
from ferrow._dataset.probes import Findings
from ferrow._dataset.request import Request
from ferrow._inputs import code
from ferrow._native import note_file, note_uncheckable

_VERSION = 1


class Fingerprint(NamedTuple):
    """It holds no text of the user's, which could be a secret, but only digests."""

    #: A digest for each path, or for a number or a flag the value itself.
    entries: dict[str, str]
    #: The same for libraries. Which of them are met depends on what the process did before, so
    #: only those that two fingerprints both have are compared.
    libraries: dict[str, str]

    @property
    def digest(self) -> str:
        return _digest((_VERSION, sorted(self.entries.items())))

    def dumps(self) -> str:
        return json.dumps([_VERSION, self.entries, self.libraries])

    def differences(self, older_text: str) -> list[str]:
        version, *parts = json.loads(older_text)
        if version != _VERSION:
            return ["another version of ferrow made it"]
        older = Fingerprint(*parts)
        changed = [
            (path, old[path], value)
            for old, new in ((older.entries, self.entries), (older.libraries, self.libraries))
            for path, value in new.items()
            if old.get(path, value) != value
        ]
        # A value says more than its holder, which changes with it.
        changed.sort(key=lambda it: (it[0].startswith("probe row"), it[2].startswith("#")))
        lines = [_change(*it) for it in changed]
        lines += [f"{path} is new" for path in self.entries if path not in older.entries]
        return lines + [f"{path} is gone" for path in older.entries if path not in self.entries]


def take(pipeline: Pipeline, request: Request, length: int | None, found: Findings) -> Fingerprint:
    """It also tells the pipeline's recorder of the files that rows use without opening them."""
    walk = pipeline.walk()
    entries = {"len(dataset)": repr(length), "Python": str(sys.implementation.cache_tag)}
    entries |= {
        "version": "#" + _digest(request.version),
        "allow_random": repr(request.allow_random),
    }
    for path, digest in walk.digests.items():
        entries[path] = walk.shown.get(path, "") + "#" + digest
    if not request.allow_random:
        entries |= {f"probe row {id}": "#" + it.hex()[:32] for id, it in found.digests.items()}
    packages = walk.packages | found.packages
    libraries = {
        f"the package {name}": "#" + _digest(it) for name, it in code.releases(packages).items()
    }
    with pipeline.recorder:
        for path in (*walk.files, *code.module_files(packages)):
            note_file(path)
        if walk.uncheckable:
            note_uncheckable(walk.uncheckable)
    return Fingerprint(entries, libraries | found.constants)


def pinned(request: Request, length: int | None, pipeline: Pipeline) -> str:
    """Stored caches are found by this, so it must stay as it is."""
    cuts = [pipeline.split.cuts] if pipeline.split else []
    return _digest((request.version, length, *cuts))


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def _change(path: str, old: str, new: str) -> str:
    (old, _, _), (new, _, _) = old.partition("#"), new.partition("#")
    if old == new == "code":
        return f"the code of {path} changed"
    return f"{path}: {old} -> {new}" if old and new and old != new else f"{path} changed"
