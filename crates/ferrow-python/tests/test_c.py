"""The C interface as it is installed, under AddressSanitizer. It is here for its Python peers."""

import os
import subprocess

import numpy as np
import pytest
from manual import ROOT

import ferrow

CRATE = ROOT / "crates/ferrow-c"
STRICT = ["-Wall", "-Wextra", "-Werror", "-g", "-fsanitize=address,undefined"]


def run(*line, **options):
    return subprocess.run(
        line, check=True, stdout=subprocess.PIPE, text=True, timeout=900, **options
    )


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("c") / "installed here"
    run(CRATE / "install.sh", prefix, "--debug")
    return prefix


def compiled(prefix, source):
    """Against the shared library, by pkg-config."""
    script = 'eval "flags=($(pkg-config --cflags --libs ferrow))" && cc "$@" "${flags[@]}"'
    variables = os.environ | {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    program = prefix.parent / source.stem
    flags = ["-std=c99", "-pedantic", *STRICT, f"-Wl,-rpath,{prefix}/lib", "-o", program]
    run("bash", "-c", script, "cc", source, *flags, env=variables)
    return program


def test_messages_loans_and_rma_in_an_event_loop(prefix, own_server):
    program = compiled(prefix, CRATE / "tests/transports.c")
    for address in ("tcp://127.0.0.1:0", f"shm://{own_server}/socket"):
        run(program, address)


def test_a_cpp_program_that_cmake_links_statically_reads_the_cache(prefix, tmp_path):
    ferrow.Cache("squares").put_batch(range(10), np.int32([[it, it * it] for it in range(10)]))
    flags = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_CXX_FLAGS={' '.join(STRICT)}"]
    run("cmake", "-S", CRATE / "tests", "-B", tmp_path, *flags)
    run("cmake", "--build", tmp_path)
    run(tmp_path / "cache")


def test_a_c_publisher_feeds_a_python_subscriber_and_a_rust_one(prefix, own_server):
    address, program = (
        f"shm://{own_server}/frames",
        compiled(prefix, CRATE / "examples/publisher.c"),
    )
    recorder = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/fan_out"
    with (
        subprocess.Popen([program, address, "2"]) as publisher,
        subprocess.Popen([recorder, address], stdout=subprocess.PIPE, text=True) as rust,
    ):
        frames = ferrow.Endpoint().subscribe(address, "frames/", queue=4, timeout=100)
        seen = [(it.tag, len(it.payload), it.payload[-1]) for it in frames]
        assert rust.stdout.read() == "the recorder saw 100 frames up to frame 99, and missed 0\n"
    assert seen == [(it, 1 << 20, it) for it in range(100)] and publisher.returncode == 0
