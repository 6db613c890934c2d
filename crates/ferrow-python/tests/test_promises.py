"""What must never change: the listings in api/, and the bytes of stored rows."""

import collections
import inspect
import json
import os
import pkgutil
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import command
from manual import PAGES, ROOT
from PIL import Image

import ferrow
from ferrow._command import program


def check_listing(name, lines):
    path, text = ROOT / "api" / name, "".join(line + "\n" for line in lines)
    if "UPDATE_API" in os.environ:
        path.write_text(text)
    assert text == path.read_text(), "if that is deliberate, run this with UPDATE_API=1"


def signature(function):
    """Without annotations, which may name private types."""
    parameters = inspect.signature(function).parameters.values()
    bare = [it.replace(annotation=it.empty) for it in parameters if it.name != "self"]
    return str(inspect.Signature(bare))


def describe(name, it):
    if not isinstance(it, type):
        yield name + (signature(it) if callable(it) else "")
    elif issubclass(it, BaseException):
        yield f"class {name}({', '.join(base.__name__ for base in it.__bases__)})"
    elif issubclass(it, dict):
        yield from (f"{name}[{key!r}]" for key in it.__annotations__)
    else:
        is_made_by_users = it in (ferrow.Cache, ferrow.Endpoint, ferrow.Job, ferrow.Loader)
        yield f"class {name}{signature(it) if is_made_by_users else ''}"
        protocols = ("__contains__", "__getitem__", "__getitems__", "__len__")
        for member in sorted({*vars(it), *getattr(it, "__ferrow_settings__", ())}):
            if member in protocols or not member.startswith("_"):
                yield from describe(f"{name}.{member}", getattr(it, member, None))


def test_the_python_api_is_that_of_the_listing():
    assert all(module.name.startswith("_") for module in pkgutil.iter_modules(ferrow.__path__))
    assert {name for name in vars(ferrow) if not name.startswith("_")} <= set(ferrow.__all__)
    each = (describe(f"ferrow.{name}", getattr(ferrow, name)) for name in ferrow.__all__)
    check_listing("python.txt", [line for lines in each for line in lines])


def usage(*words):
    """Each command, argument and flag that the help shows, with its choices and its default."""
    text, name = command(*words, "-h").stdout, " ".join(["ferrow", *words])
    yield re.search(r"^Usage: (.*)", text, re.M)[1]
    for heading, section in re.findall(r"^(\w+):\n((?: .*\n)+)", text, re.M):
        for item, meaning in re.findall(r"^ {2,6}(\S.*?)(?:  +|\n {10})(.*)", section, re.M):
            if heading == "Commands":
                yield from usage(*words, item) if item != "help" else ()
            elif item != "-h, --help":
                values = re.findall(r"\[(?:default: \S+|possible values: .*?)\]", meaning)
                yield " ".join([name, item, *values])


def test_the_commands_and_flags_are_those_of_the_listing():
    check_listing("command-line.txt", usage())


def keys(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys(item, path + "[]")} or {path + "[]"}
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in keys(item, f"{path}.{name}")}
    return {path}


def test_the_json_keys_are_those_of_the_listing(tmp_path):
    lines = []

    def note(name, *arguments):
        report = json.loads(command(*name.split(), *arguments, "--json").stdout)
        lines.extend(f"ferrow {name} {key}" for key in sorted(keys(report)))

    np.save(rows := tmp_path / "rows.npy", np.zeros((2, 3)))
    command("cache", "start", "--idle-timeout=2m")
    note("cache load", "rows", rows)
    note("cache stat", "rows")
    note("cache missing", "rows", "0..9")
    for name in ("cache list", "cache info", "cache session list", "doctor"):
        note(name)
    note("demo", rows)
    listen = [*program(), "perf", "listen", "tcp://127.0.0.1:0", "--once", "--json"]
    with subprocess.Popen(listen, stdout=subprocess.PIPE) as listener:
        try:
            said = json.loads(listener.stdout.readline())
            lines.extend(f"ferrow perf listen {key}" for key in sorted(keys(said)))
            note("perf connect", said["address"], "--duration=1ms", "--api=blocking")
        finally:
            listener.kill()
    check_listing("json.txt", lines)


def test_the_manual_names_every_flag_key_and_variable():
    manual = "".join(PAGES.values())
    flags = re.findall(r"--[\w-]+", (ROOT / "api/command-line.txt").read_text())
    json_keys = re.findall(r"\.(\w+)", (ROOT / "api/json.txt").read_text())
    unnamed = {it for it in flags + json_keys if not re.search(rf'[`" ]{it}[`" ]', manual)}
    assert not unnamed - {"--version"}

    sources = [*ROOT.glob("crates/*/src/**/*.rs"), *Path(ferrow.__file__).parent.rglob("*.py")]
    published = (path for path in sources if not {"ferrow-trials", "tests"} & {*path.parts})
    read = {name for path in published for name in re.findall(r'"(FERROW_\w+)"', path.read_text())}
    assert read == set(re.findall(r"FERROW_\w+", PAGES["docs/reference/environment.md"]))


Pair = collections.namedtuple("Pair", "x y", module="pairs")
BYTE = np.array([7], np.uint8)


def text(value):
    return b"s" + bytes([len(value), 0, 0, 0]) + value.encode()


def number(value):
    return b"i" + bytes([value, 0, 0, 0, 0, 0, 0, 0])


def group(*values, tag=b"("):
    return tag + bytes([len(values), 0, 0, 0]) + b"".join(values)


#: Written from docs/formats/python-rows.md: a row, the names of its columns, and their bytes.
STORED = [
    (BYTE, ["data"], b"\7"),
    (np.int16(7), ["data"], b"\7\0"),
    (torch.from_numpy(BYTE), ["tensor"], b"\7"),
    (b"row", ["bytes"], b"row"),
    (
        [BYTE, np.uint8(8), torch.from_numpy(BYTE), b"\x09"],
        4,
        b"\7\x08\7\x09" + group(b"c\0", b"c\1", b"c\2", b"c\3", tag=b"["),
    ),
    (
        {"k": (None, True, False, 5, 2.0)},
        0,
        b"{\1\0\0\0" + text("k") + group(b"N", b"T", b"F", number(5), b"f" + bytes(7) + b"\x40"),
    ),
    (
        (BYTE,) * 97,
        96,
        b"\7" * 96 + group(*[b"c\0"] * 96, b"e\0" + text("uint8") + group(number(1)) + b"\7"),
    ),
    (1 << 64, 0, b"@" + text("int") + b"N" + text("0x10000000000000000")),
    ("\ud800", 1, b"\xed\xa0\x80@" + text("str") + b"Nc\3"),
    (0j, 0, b"@" + text("complex") + b"N" + group(*[b"f" + bytes(8)] * 2)),
    (bytearray(b"a"), 1, b"a@" + text("bytearray") + b"Nc\3"),
    (collections.OrderedDict(), 0, b"@" + text("OrderedDict") + b"N" + group(tag=b"{")),
    (torch.Size([3]), 0, b"@" + text("Size") + b"N" + group(number(3))),
    (
        Pair(1, 2),
        0,
        b"@"
        + text("namedtuple")
        + group(text("pairs"), text("Pair"), group(text("x"), text("y")))
        + group(number(1), number(2)),
    ),
    (
        np.array([(7,)], [("a", "u1")]),
        1,
        b"\7@"
        + text("records")
        + group(group(group(text("a"), text("|u1")), tag=b"["), b"F")
        + b"c\0",
    ),
    (
        torch.from_numpy(BYTE).view(torch.float8_e5m2),
        1,
        b"\7@" + text("tensor bits") + text("float8_e5m2") + b"c\2",
    ),
    (
        Image.new("L", (1, 1), 7),
        1,
        b"\7@"
        + text("PIL")
        + group(text("L"), group(number(1), number(1)), b"N", group(tag=b"{"))
        + b"c\3",
    ),
]


def test_rows_are_stored_as_the_manual_says():
    """test_rows.py shows that these bytes are read back."""
    for position, (row, _, _) in enumerate(STORED):
        ferrow.Cache(f"{position:02}").put(0, row)
    listed = sorted(
        json.loads(command("cache", "list", "--json").stdout), key=lambda it: it["name"]
    )
    for cache, (row, names, stored) in zip(listed, STORED, strict=True):
        if isinstance(names, int):
            names = [*map(str, range(names)), "python-outline-1"]
        assert [column["name"] for column in cache["columns"]] == names, row
        cat = [*program(), "cache", "cat", cache["name"]]
        assert subprocess.run(cat, capture_output=True, check=True).stdout == stored, row


@pytest.mark.parametrize(
    ("rows", "fingerprint"),
    [
        (range(3), "09adfad93d2ec7060cf3d869e76a28bd"),
        (iter(range(3)), "23070de8c6e55dbe482bc7e52739962d"),
    ],
)
def test_a_name_and_a_version_find_the_cache_of_an_earlier_release(rows, fingerprint):
    assert ferrow.cached(rows, "rows", version="v1").cache.fingerprint == fingerprint
