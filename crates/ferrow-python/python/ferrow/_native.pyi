from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from typing import Any, SupportsIndex, TypeAlias, final

from numpy.typing import NDArray

from ferrow._stats import Stats

_Ids: TypeAlias = Iterable[SupportsIndex] | NDArray[Any]
#: One for all the servers, or each one's by its address.
_Secrets: TypeAlias = str | dict[str, str] | None

__version__: str

class CacheError(Exception):
    """The cache or its server refused. The base of the errors below."""

class ServerGone(CacheError):
    """The server cannot be started or reached, has died, or does not answer."""

class CacheFull(CacheError):
    """There is no room for a row or for a new cache."""

class CacheDropped(CacheError):
    """The cache was dropped, or its server came back without it."""

class RowConflict(CacheError):
    """The id already has a row, which differs."""

class UnsupportedRow(TypeError):
    """A row holds something that cannot be stored. The message names the field."""

@final
class Cache:
    """Rows by id, shared by every process that names them.

    It opens the cache, and creates it and starts the local server if need be. It may be used from
    any thread and after a fork. A pickled one opens the cache at its first use, and never creates
    it or starts a server.
    """

    def __new__(
        cls,
        name: str,
        *,
        fingerprint: str | None = None,
        session: str | None = None,
        recomputable: bool = False,
        server: str | None = None,
        secret: _Secrets = None,
    ) -> Cache: ...
    @property
    def name(self) -> str: ...
    @property
    def fingerprint(self) -> str: ...
    def put(self, id: SupportsIndex, row: object) -> None:
        """Stores a row. The same row again does nothing."""

    def put_batch(self, ids: _Ids, rows: object) -> None:
        """Stores a row for each id. The first index of `rows` is the row."""

    def get(self, id: SupportsIndex) -> Any:
        """A copy of the row, which the caller may change."""

    def get_batch(self, ids: _Ids, out: Any = None) -> Any:
        """The rows as one array, whose first index is the row."""

    def view(self, id: SupportsIndex) -> Any:
        """The row, with read-only arrays on the shared pages."""

    def prefetch(self, ids: _Ids) -> None:
        """Has rows that other machines hold sent ahead of the next read of `ids`."""

    def stats(self) -> Stats:
        """The cache and its servers, as they are now."""

    def drop(self) -> None:
        """Removes the cache, for every process."""

    def __len__(self) -> int: ...
    def __contains__(self, id: object, /) -> bool: ...

def get_or_compute(
    cache: Cache,
    ids: _Ids,
    compute: Callable[[int], object],
    check: Callable[[], object] | None = None,
) -> tuple[list[Any], CacheError | None]:
    """A private copy of each id's row, and what kept any of them from being stored.

    `compute` is called for the missing rows that no other process is computing, once each. The rows
    are complete whatever happens to the server: `ServerGone`, `CacheFull`, `CacheDropped` and
    `RowConflict` are returned, not raised. What `compute` raises passes through, as does
    `UnsupportedRow`; that row is not stored, and those computed before it are.

    `check` is called before rows are stored. If it raises, those since its last call are not.
    """

def get_present(cache: Cache, ids: _Ids) -> dict[int, Any]:
    """A private copy of each row that the cache has. It claims nothing."""

def build(
    name: str,
    fingerprint: str,
    rows: Callable[[], Iterable[object]],
    *,
    server: str | None = None,
    secret: _Secrets = None,
) -> Cache:
    """The sealed cache of `rows()`, with ids from 0.

    One process calls `rows`. The others wait, and one takes over if it fails. After `CacheFull`
    or any other error, nothing is kept.
    """

def share_server(at: str, secret: str) -> tuple[str, str]:
    """Has the local server take clients at `at` too, and returns that as bound, with its secret.

    A server that must first be started gets `secret`.
    """

def room_bytes(cache: Cache) -> int:
    """What the cache holds and could still get, in memory or on disk, counting evictions."""

def row_bytes(row: object) -> int:
    """About what a row costs in a cache, with its share of the index."""

def row_digest(row: object) -> bytes:
    """A hash of a row's types, shapes and bytes. Rows that are stored alike have the same.

    It takes values of any size, and copies no array that is in C order.
    """

def file_stamps(paths: Sequence[str | PathLike[str]]) -> bytes:
    """Three native `int64` for each path: its size, and its `mtime` and `ctime` in nanoseconds.

    The size is -2 for a directory, and -1 for anything else that is not a file. Its times are 0.
    """

def reopen(name: str, fingerprint: str, session: str, server: str, secret: _Secrets) -> Cache:
    """Unpickles a cache."""

def main(program: Sequence[str], arguments: Sequence[str]) -> int:
    """Runs the `ferrow` command. `program` is the command line that runs it again."""
