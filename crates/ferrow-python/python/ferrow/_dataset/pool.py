"""Pools the servers of a job's nodes, through `torch.distributed`."""

import ipaddress
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ferrow import _native

T = TypeVar("T")


@dataclass(frozen=True)
class Pool:
    #: Each server's secret, by its address. They differ if the servers are from different jobs.
    members: dict[str, str] = field(repr=False)
    #: Tells this node from the others, each of which may have its own copy of the files.
    node: str


#: Takes this rank's fingerprint, and gives every rank's.
Agree = Callable[[str | None], list[str | None]]


@contextmanager
def meeting(pool: Pool | None) -> Iterator[Agree]:
    """The ranks exchange their fingerprints once. They wait for each other even if one fails."""
    everyone: list[str | None] = []

    def agree(own: str | None) -> list[str | None]:
        everyone[:] = everyone or (gather(own) if pool else [own])
        return everyone

    try:
        yield agree
    finally:
        agree(None)


def join() -> Pool | None:
    """Has every node run a server that the others can reach. Every rank must call this.

    `None` if the job has one node, or `FERROW_SERVER` already says where the servers are.
    """
    import torch.distributed as distributed

    if not distributed.is_initialized():
        if int(os.environ.get("WORLD_SIZE") or 1) > 1:
            raise RuntimeError("call torch.distributed.init_process_group before pool=True is used")
        return None
    if os.environ.get("FERROW_SERVER", "").strip():
        return None

    host = _own_host()
    if len(set(gather((host, os.environ.get("FERROW_DIR"))))) == 1:
        return None
    secret = _agree_on_secret()
    address = f"tcp://[{host}]:0" if ":" in host else f"tcp://{host}:0"
    outcome: tuple[str, str] | Exception
    try:
        bound, own = _native.share_server(address, secret)
        outcome = bound, _native.seal_secret(own, _native.public_key(secret))
    except (_native.CacheError, ValueError) as error:
        outcome = error
    # All ranks fail together, where the others would wait for the one that has gone.
    members = {}
    for rank, member in enumerate(gather(outcome)):
        if isinstance(member, Exception):
            raise type(member)(f"the node of rank {rank} cannot join the pool: {member}")
        members[member[0]] = _native.open_secret(member[1], secret)
    return Pool(members, host)


def _agree_on_secret() -> str:
    """Rank 0's, which it seals to each rank's key, since a process group carries it in clear."""
    import torch.distributed as distributed

    own, rank = _native.random_secret(), distributed.get_rank()
    keys = gather(_native.public_key(own))
    sealed = gather([_native.seal_secret(own, key) for key in keys] if rank == 0 else [])
    return _native.open_secret(sealed[0][rank], own)


def gather(own: T) -> list[T]:
    import torch.distributed as distributed

    everyone: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(everyone, own)
    return everyone


def _own_host() -> str:
    """`FERROW_HOST`, or else the address from which this node reaches the job's master."""
    chosen = os.environ.get("FERROW_HOST", "").strip().strip("[]")
    own = chosen or _source_towards(os.environ.get("MASTER_ADDR") or socket.gethostname())
    # The master's own name may mean loopback to it, as on Debian.
    others = [host for host in gather(own) if not _is_loopback(host)]
    return _source_towards(others[0]) if others and not chosen and _is_loopback(own) else own


def _source_towards(host: str) -> str:
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # This only looks the route up.
            source = str(probe.getsockname()[0])
    except OSError:
        return "127.0.0.1"
    return "127.0.0.1" if _is_loopback(source) else source


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
