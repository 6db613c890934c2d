from collections.abc import Callable, Coroutine, Iterable, Sequence
from os import PathLike
from typing import Any, Literal, SupportsIndex, TypeAlias, TypeVar, final

from numpy.typing import NDArray

from ferrow._loader.recognise import Augmentation
from ferrow._stats import Stats

_T = TypeVar("_T")
_Ids: TypeAlias = Iterable[SupportsIndex] | NDArray[Any]
#: One for all the servers, or each one's by its address.
_Secrets: TypeAlias = str | dict[str, str] | None
_Soon: TypeAlias = Coroutine[Any, Any, _T]
_Incoming: TypeAlias = (
    tuple[Literal["connected"], Connection, None]
    | tuple[Literal["message"], Connection, Message]
    | tuple[Literal["call"], Connection, Call]
    | tuple[Literal["ended"], Connection, ConnectionEnded]
)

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
        """Stores a row for each id, from an array, a list of rows, or what `get_batch` returns."""

    def get(self, id: SupportsIndex) -> Any:
        """A copy of the row, which the caller may change."""

    def get_batch(self, ids: _Ids, out: Any = None) -> Any:
        """The rows as one array, whose first index is the row."""

    def view(self, id: SupportsIndex) -> Any:
        """The row, with read-only arrays. A large one lies on the shared pages, copy-on-write."""

    def prefetch(self, ids: _Ids) -> None:
        """Has rows that other machines hold sent ahead of the next read of `ids`."""

    def stats(self) -> Stats:
        """The cache and its servers, as they are now."""

    def drop(self, *, give_up_lost_members: bool = False) -> None:
        """Removes the cache, for every process.

        In a pool that takes every member, unless the lost are given up.
        """

    def __len__(self) -> int: ...
    def __contains__(self, id: object, /) -> bool: ...

@final
class Caches:
    """The caches of one name, on a server or in a pool. The local server is started if need be."""

    def __new__(
        cls, name: str, *, server: str | None = None, secret: _Secrets = None
    ) -> Caches: ...
    def fingerprints(self) -> list[str]:
        """The fingerprint of each, from the newest to the oldest."""

    def rows(self, fingerprint: str) -> Cache:
        """The cache of rows with this fingerprint, which is made if need be."""

    def inputs(self, fingerprint: str) -> Cache:
        """The cache that holds the log of its inputs, which is made if need be."""

    def build(self, fingerprint: str, rows: Callable[[], Iterable[object]]) -> Cache:
        """The sealed cache of `rows()`, with ids from 0.

        One process calls `rows`. The others wait, and one takes over if it fails. After `CacheFull`
        or any other error, nothing is kept.
        """

    def drop_unused(self, fingerprints: Sequence[str]) -> None:
        """Drops those of these caches that nobody has open."""

@final
class PackedRow:
    """A copy of a row, as the cache stores it. Raises `UnsupportedRow`."""

    def __new__(cls, row: object) -> PackedRow: ...
    def unpack(self) -> Any:
        """The row as a reader of the cache would get it."""

def unpickle_row(columns: Sequence[tuple[str, str, Sequence[int], bytes]]) -> PackedRow: ...
def read_rows(
    cache: Cache, ids: Sequence[int], *, without_server: bool = False
) -> tuple[list[Any], list[int]]:
    """A private copy of each row, and the positions of those that are missing and left `None`."""

def claim_rows(cache: Cache, ids: Sequence[int]) -> list[list[int]]:
    """The ids for the caller to compute, those that others compute, and those that are there.

    If all that it can do is wait for others, it waits for a moment.
    """

def release_rows(cache: Cache, ids: Sequence[int]) -> None:
    """Lets others take over rows that the caller has claimed."""

def store_rows(
    cache: Cache, ids: Sequence[int], rows: Sequence[PackedRow], seconds: float
) -> list[int]:
    """Stores rows that took `seconds` to compute, and returns their ids."""

def describe(cache: Cache, total_rows: int) -> None:
    """Tells `ferrow cache list` that this program fills the cache, and how many rows it can get."""

@final
class Recorder:
    """Records what is read inside its `with` blocks, each thing once. It can be pickled."""

    def __new__(cls) -> Recorder: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *_exception: object) -> None: ...
    @property
    def uncheckable(self) -> str | None:
        """The first thing that was read and that no later run can check."""

def is_observed() -> bool:
    """Whether this thread works for rows that are being recorded."""

def unobserved(function: Callable[[], _T]) -> _T:
    """Calls `function`, and records nothing of what this thread reads meanwhile."""

def note_file(path: str | PathLike[str]) -> None:
    """Counts a file as read, if this thread is observed. So do the next two."""

def note_variable(name: str) -> None: ...
def note_uncheckable(cause: str) -> None: ...

@final
class InputLog:
    """What the rows of one cache have read, kept in `store`. It can be pickled."""

    def __new__(cls, store: Cache, length: int, run: str, node: str) -> InputLog: ...
    @property
    def description(self) -> str:
        """What the first record says of the pipeline. It is empty if there is none."""

    def changes(self, most: int) -> list[str]:
        """Reads the whole log, and says what has changed. It stops once it has `most` things."""

    def covers(self, rows: Cache) -> bool:
        """Whether the log lists every row of `rows`. It does not if records have been lost."""

    def lists(self, ids: Sequence[int]) -> bool:
        """Whether the log has the inputs of the rows `ids`."""

    def admits(self, ids: Sequence[int]) -> bool:
        """Whether this process may use the rows `ids`, which it has just read."""

    def append(
        self, recorder: Recorder, ids: Sequence[int], description: str | None = None
    ) -> bool:
        """Appends what `recorder` has, for the rows `ids`. `False` if they must not be stored here.

        With a `description` the record must be the first.
        """

@final
class Schedule:
    """One rank's rows, from the position `start` of the order that all ranks share."""

    def __new__(
        cls, rows: int, shuffle: bool, seed: int, epoch: int, start: int, rank: int, ranks: int
    ) -> Schedule: ...
    def rows(self, first: int, end: int) -> list[int]:
        """The rows of the turns from `first` to before `end`."""

    def seeds(self, first: int, end: int) -> list[int]:
        """The seeds of their augmentations."""

@final
class LocalOrder:
    """Has each rank read mostly the rows that its own node holds."""

    def __new__(
        cls, rows: int, ids: Any, members: list[tuple[int, int]], homes: list[int | None]
    ) -> LocalOrder: ...
    def apply(self, usual: Schedule) -> Schedule: ...

def pool_members(cache: Cache) -> list[tuple[int, int, bool]]:
    """The identity and the weight of each server that owns rows, and whether it is local."""

@final
class Buffers:
    """The memory of a loader's batches. `allocate` gives a new array of so many bytes."""

    def __new__(cls, allocate: Callable[[int], NDArray[Any]]) -> Buffers: ...

@final
class Ring:
    """The threads of one epoch, for rows that are like `sample`. Raises `UnsupportedRow`."""

    def __new__(
        cls,
        cache: Cache,
        schedule: Schedule,
        *,
        ids: NDArray[Any] | None,
        sample: PackedRow,
        is_split: bool,
        image: Augmentation | None,
        batch_size: int,
        threads: int,
        buffers: Buffers,
        as_tensors: bool,
    ) -> Ring: ...
    @property
    def task_rows(self) -> int:
        """About how many rows make one thread's task."""

    def submit(self, first: int, end: int, supplied: dict[int, PackedRow]) -> Gathering:
        """Starts to gather the turns from `first` to before `end`."""

    def close(self) -> None: ...

@final
class Gathering:
    """Rows that are being gathered. Its attributes hold once it is done."""

    def is_done(self) -> bool: ...
    def wait(self) -> None: ...
    @property
    def is_whole(self) -> bool: ...
    @property
    def missing(self) -> list[int] | None: ...
    @property
    def problem(self) -> tuple[int, str, bool] | None:
        """The first turn whose row was refused, why, and whether it is broken."""

    def ids(self) -> NDArray[Any]: ...
    def batches(self) -> list[Any]: ...

def usable_cores() -> int:
    """How many cores this process may use, within its affinity and its control group's quota."""

class ConnectionEnded(ConnectionError):
    """The connection is over, or never opened."""

    #: Whether one side closed it in good order.
    is_closed: bool
    #: How many sends were acknowledged, may have arrived, and were not sent, if that is known yet.
    outcomes: tuple[int, int, int] | None

class CallFailed(Exception):
    """A call has no reply. Its `__cause__` is a `TimeoutError` if the time ran out."""

    #: If not, making the call again cannot repeat it.
    may_have_run: bool

class JobFailed(RuntimeError):
    """The job cannot be joined, or cannot go on."""

@final
class Message:
    """A message that has arrived. Sending it passes on its payload and metadata."""

    @property
    def value(self) -> Any:
        """What was sent. A buffer comes as `bytes`, and arrays are read-only views."""

    @property
    def payload(self) -> memoryview: ...
    @property
    def metadata(self) -> bytes: ...
    @property
    def tag(self) -> int: ...
    @property
    def topic(self) -> str | None: ...
    @property
    def is_urgent(self) -> bool: ...

@final
class Endpoint:
    """Listens, and makes connections. Any thread may use it, but no forked child.

    `secret` and `plaintext` default to `FERROW_SECRET` and `FERROW_PLAINTEXT`.
    """

    def __new__(cls, *, secret: str | None = None, plaintext: bool | None = None) -> Endpoint: ...
    def listen(self, address: str) -> str:
        """Accepts whoever is admitted at `address`, and returns that as it was bound."""

    def connect(
        self, address: str, *, timeout: float | None = ..., wait_for_listener: bool = False
    ) -> Connection: ...
    def connect_async(
        self, address: str, *, timeout: float | None = ..., wait_for_listener: bool = False
    ) -> _Soon[Connection]: ...
    def recv(self, timeout: float | None = None) -> tuple[Connection, Message]: ...
    def recv_async(self) -> _Soon[tuple[Connection, Message]]: ...
    def recv_call(self, timeout: float | None = None) -> Call: ...
    def recv_call_async(self) -> _Soon[Call]: ...
    def incoming(self, timeout: float | None = None) -> _Incoming:
        """Whatever happens next: its kind, the client, and the message, call or error."""

    def incoming_async(self) -> _Soon[_Incoming]: ...
    def publisher(self) -> Publisher: ...
    def subscribe(
        self,
        address: str,
        *prefixes: str,
        queue: int,
        keep_newest: bool = False,
        timeout: float | None = ...,
    ) -> Subscriber:
        """With `queue` messages unread, the publisher waits, or else the oldest is dropped."""

    def subscribe_async(
        self,
        address: str,
        *prefixes: str,
        queue: int,
        keep_newest: bool = False,
        timeout: float | None = ...,
    ) -> _Soon[Subscriber]: ...
    def register(self, size: int, *, writable: bool = False) -> Region: ...
    def close(self, timeout: float | None = ...) -> None:
        """Closes every connection, and raises unless all that was sent has arrived."""

    def close_async(self, timeout: float | None = ...) -> _Soon[None]: ...

@final
class Connection:
    """An open connection. Two objects for the same one are equal."""

    @property
    def address(self) -> str: ...
    def send(
        self, value: object, tag: int = 0, *, urgent: bool = False, timeout: float | None = None
    ) -> None:
        """Queues a copy of any buffer, or of any row that the cache can store."""

    def send_async(self, value: object, tag: int = 0, *, urgent: bool = False) -> _Soon[None]: ...
    def recv(self, timeout: float | None = None, *, tag: int | None = None) -> Message: ...
    def recv_async(self, *, tag: int | None = None) -> _Soon[Message]: ...
    def call(self, value: object, tag: int = 0, *, timeout: float | None) -> Message:
        """Sends `value` to the peer's `recv_call`, and returns the reply. Raises `CallFailed`."""

    def call_async(
        self, value: object, tag: int = 0, *, timeout: float | None
    ) -> _Soon[Message]: ...
    def read(self, region: bytes, offset: int, size: int) -> memoryview: ...
    def read_async(self, region: bytes, offset: int, size: int) -> _Soon[memoryview]: ...
    def write(self, region: bytes, offset: int, data: object) -> None: ...
    def write_async(self, region: bytes, offset: int, data: object) -> _Soon[None]: ...
    def flush(self, timeout: float | None = None) -> None: ...
    def flush_async(self) -> _Soon[None]: ...
    def close(self, timeout: float | None = ...) -> None: ...
    def close_async(self, timeout: float | None = ...) -> _Soon[None]: ...
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...

@final
class Call:
    """A peer's request, which waits for a reply. Letting go of it fails the call."""

    @property
    def request(self) -> Message: ...
    @property
    def connection(self) -> Connection: ...
    @property
    def is_cancelled(self) -> bool: ...
    @property
    def time_left(self) -> float: ...
    def reply(self, value: object, tag: int = 0) -> None: ...
    def reply_async(self, value: object, tag: int = 0) -> _Soon[None]: ...
    def fail(self, reason: str) -> None: ...

@final
class Publisher:
    """Sends each value to all who have subscribed to its topic."""

    def publish(
        self, topic: str, value: object, tag: int = 0, *, timeout: float | None = None
    ) -> None: ...
    def publish_async(self, topic: str, value: object, tag: int = 0) -> _Soon[None]: ...
    def wait_for_subscribers(self, count: int, timeout: float | None = None) -> int: ...
    def close(self) -> None: ...

@final
class Subscriber:
    """A subscription to one publisher. Iterating over it gives messages until that closes."""

    def recv(self, timeout: float | None = None) -> Message: ...
    def recv_async(self) -> _Soon[Message]: ...
    @property
    def dropped(self) -> int: ...
    def __iter__(self) -> Subscriber: ...
    def __next__(self) -> Message: ...

@final
class Region:
    """Memory that peers reach with `Connection.read` and `write`, until it is closed."""

    @property
    def handle(self) -> bytes: ...
    @property
    def array(self) -> NDArray[Any]: ...
    def close(self) -> None: ...

@final
class Job:
    """This process's place in a job that `ferrow run` or `mpiexec` started."""

    def __new__(cls) -> Job: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def endpoint(self) -> Endpoint: ...
    def peer(self, rank: int) -> Connection: ...
    def send(self, rank: int, value: object, tag: int = 0) -> None: ...
    def recv(self, timeout: float | None = None) -> tuple[int, Message]: ...
    def recv_async(self) -> _Soon[tuple[int, Message]]: ...
    def lost_ranks(self) -> list[int]: ...
    def rank_of(self, connection: Connection) -> int | None: ...
    def barrier(self) -> None: ...
    def put(self, key: str, value: bytes) -> None: ...
    def get(self, rank: int, key: str) -> bytes | None: ...

@final
class Wakeups:
    """The numbers of the tasks that are due to be polled, behind a descriptor."""

    def __new__(cls) -> Wakeups: ...
    def fileno(self) -> int: ...
    def take(self) -> list[int]: ...

@final
class Task:
    def poll(self, wakeups: Wakeups, number: int) -> tuple[Any] | None: ...
    def close(self) -> None: ...

def close_endpoints() -> None:
    """Delivers what is still queued, at the end of the program."""

def share_server(at: str, secret: str) -> tuple[str, str]:
    """Has the local server take clients at `at` too, and returns that as bound, with its secret.

    A server that must first be started gets `secret`.
    """

def random_secret() -> str:
    """A new secret that nobody can guess."""

def public_key(secret: str) -> str:
    """The key to which others seal what only the holders of `secret` may open."""

def seal_secret(secret: str, public_key: str) -> str:
    """`secret`, for the owner of `public_key` alone."""

def open_secret(sealed: str, own: str) -> str:
    """A secret that is as good as the one that was sealed to the public key of `own`."""

def size_text(bytes: int) -> str: ...
def room_bytes(cache: Cache) -> tuple[int, str]:
    """What the cache holds and could still get, counting evictions, and the settings for more."""

def row_bytes(row: object) -> int:
    """About what a row costs in a cache, with its share of the index."""

def row_digest(row: object) -> bytes:
    """A hash of a row's types, shapes and bytes. Rows that are stored alike have the same.

    It takes values of any size, and copies no array that is in C order.
    """

def reopen(name: str, fingerprint: str, session: str, server: str, secret: _Secrets) -> Cache:
    """Unpickles a cache."""

def main(program: Sequence[str], arguments: Sequence[str]) -> int:
    """Runs the `ferrow` command. `program` is the command line that runs it again."""
