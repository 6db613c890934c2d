"""Finds the files that a data set names, and hashes their sizes and times."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import compress, islice
from tempfile import gettempdir

import numpy as np

from ferrow._native import file_stamps, row_digest

#: How many texts of a field are tried, to see whether it holds paths and what they start from.
_SAMPLE = 64
_MOST_BASES = 64
#: So many listed files in a folder are its samples. Fewer may be tables of labels.
_MANY = 64
_MOST_FOUND, _MOST_FOUND_PER_ROW = 100_000, 16
_LONGEST_PATH = 4096
#: The size that `file_stamps` gives a folder.
_FOLDER = -2
#: What programs leave in a folder as they run.
_BY_PRODUCTS = re.compile(
    r"^\.|^ferrow-|^__pycache__$|^lock\.mdb$|tfevents|-shm$"
    r"|\.(py|pyc|ipynb|log|out|err|lock|tmp|ckpt|sock)$"
)


class Files:
    """The files among `texts`, from the working directory or from a folder among them.

    A folder in which few of them lie is where the data set finds files by names that it makes up.
    All of its files count, unless there are far more of them than `rows`.
    """

    def __init__(self, texts: Mapping[str, list[str]], rows: int) -> None:
        self._paths: list[str] = []
        self._stats = [np.empty((0, 3), np.int64)]
        self._folders: dict[str, str] = {}
        fields = [[*dict.fromkeys(filter(_may_be_path, field))] for field in texts.values()]
        self._resolve(fields)
        self._listed = len(self._paths)
        listed = _totals(Counter(path.rpartition("/")[0] for path in set(self._paths)))
        skipped = {name for name, count in listed.items() if count >= max(min(rows, _MANY), 2)}
        skipped.update(_totals(Counter([os.getcwd(), os.path.expanduser("~"), gettempdir()])))
        most_found = _MOST_FOUND + _MOST_FOUND_PER_ROW * rows
        for name, folder in list(self._folders.items()):
            if name not in skipped and most_found > 0:
                found = list(islice(_entries(folder), most_found + 1))
                most_found -= len(found)
                if most_found >= 0:
                    skipped.update(self._add(sorted(found)))

    def _resolve(self, fields: list[list[str]]) -> None:
        self._folders[os.getcwd()] = os.getcwd()
        self._folders |= self._add([path for field in fields for path in _absolute(field)])
        fields = list(map(_relative, fields))
        for index in range(_MOST_BASES):
            for base in list(islice(self._folders.values(), index, index + 1)):
                for field in filter(partial(_starts_from, base), filter(None, fields)):
                    self._folders |= self._add([f"{base}/{text}" for text in field])

    def _add(self, paths: list[str]) -> dict[str, str]:
        """Keeps the files, and returns the folders by their plain names."""
        stats = np.frombuffer(file_stamps(paths), np.int64).reshape(-1, 3)
        is_file, is_folder = stats[:, 0] >= 0, stats[:, 0] == _FOLDER
        self._paths += compress(paths, is_file.tolist())
        self._stats.append(stats[is_file])
        return {os.path.normpath(path): path for path in compress(paths, is_folder.tolist())}

    def digests(self, written: range) -> tuple[bytes, bytes]:
        """One of the paths and sizes, and one of the times, which differ between copies.

        A file whose time is in `written` is an output, such as a log. So are those found in its
        folder whose names differ from it only by a number.
        """
        paths, stats = self._paths, np.concatenate(self._stats)
        is_input = (stats[:, 2] < written.start) | (stats[:, 2] >= written.stop)
        if outputs := {_unnumbered(paths[index]) for index in np.flatnonzero(~is_input).tolist()}:
            found = paths[self._listed :]
            is_input[self._listed :] = [_unnumbered(path) not in outputs for path in found]
        names = os.fsencode("\0".join(compress(paths, is_input.tolist())))
        return row_digest((names, stats[is_input, 0])), row_digest(stats[is_input, 1:])


def _may_be_path(text: str) -> bool:
    if not 0 < len(text) < _LONGEST_PATH or "\0" in text or "\n" in text:
        return False
    return not text.startswith(("/dev/", "/proc/", "/sys/")) or text.startswith("/dev/shm/")


def _absolute(field: Iterable[str]) -> list[str]:
    paths = (text for text in field if text[0] == "/" or text[:2] == "~/")
    return [os.path.expanduser(path) if path[0] == "~" else path for path in paths if path != "/"]


def _relative(field: list[str]) -> list[str]:
    if len(field) > _SAMPLE:
        return [text for text in field if text[0] not in "/~"]
    # It may be the middle of f"{root}/images/{name}".
    return [inner for text in field if (inner := text.lstrip("/"))]


def _starts_from(base: str, field: list[str]) -> bool:
    """Whether enough texts name something in `base`. In a vocabulary a few do by chance."""
    sample = field[:: len(field) // _SAMPLE + 1]
    present = sum(os.path.lexists(f"{base}/{text}") for text in sample)
    return present > (len(sample) // 8 if len(field) > _SAMPLE else 0)


def _totals(counts: Counter[str]) -> Counter[str]:
    """For each folder and each above it, by its plain name, the sum of the counts within it."""
    totals: Counter[str] = Counter()
    for folder, count in counts.items():
        below, folder = None, os.path.normpath(folder)
        while folder != below:
            totals[folder] += count
            below, folder = folder, os.path.dirname(folder)
    return totals


def _entries(folder: str) -> Iterable[str]:
    """All that is below `folder`, through links too, with each folder entered once."""
    pending, entered = [folder], set()
    while pending:
        try:
            real = os.path.realpath(folder := pending.pop())
            if real in entered:
                continue
            entered.add(real)
            with os.scandir(folder) as entries:
                inner = []
                for entry in entries:
                    if not _BY_PRODUCTS.search(entry.name):
                        yield entry.path
                        inner += [entry.path] if entry.is_dir() else []
            pending += sorted(inner)
        except OSError:
            continue


def _unnumbered(path: str) -> tuple[str, str]:
    folder, _, name = path.rpartition("/")
    return folder, re.sub(r"\d+", "0", name)
