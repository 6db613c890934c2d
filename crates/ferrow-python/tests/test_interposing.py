"""The hooks in libc, beside native code that is built for each test."""

import os
import platform
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

HEADERS = "dlfcn fcntl glob pthread stdio stdlib sys/mman sys/stat sys/wait time unistd"

PRELUDE = """
import ctypes, os
from ferrow._native import Recorder

def record(row):
    with (recorder := Recorder()):
        row()
    return recorder

def has_read(row, name="table"):
    return name.encode() in record(row).__getstate__()

def load():
    return ctypes.CDLL("./native.so")
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("table").write_text("1\n")


def build(source, *options, output="native.so"):
    headers = "".join(f"#include <{name}.h>\n" for name in HEADERS.split())
    Path("native.c").write_text(f"#define _GNU_SOURCE\n{headers}{source}")
    kind = ["-shared", "-fPIC"] if output.endswith(".so") else []
    subprocess.run(["cc", "-w", "-pthread", *kind, "native.c", "-o", output, *options], check=True)


def check(script, python=sys.executable, **variables):
    """In a new process, since the hooks are installed once and a fault may be a deadlock."""
    line = [python, "-c", PRELUDE + script]
    subprocess.run(line, env=os.environ | variables, check=True, timeout=20)


@pytest.mark.parametrize("before", ["", "Recorder()"], ids=["loaded before", "loaded after"])
def test_a_library_that_was_built_for_an_older_glibc_is_observed(before):
    version = "GLIBC_2.17" if platform.machine() == "aarch64" else "GLIBC_2.2.5"
    build(
        f"""
        __asm__(".symver glob, glob@{version}");
        __asm__(".symver __xstat, __xstat@{version}");
        int __xstat(int, const char *, struct stat *);
        int search(void) {{ glob_t found; return glob("t*", 0, 0, &found); }}
        int look(void) {{ struct stat file; return __xstat(0, "table", &file); }}
        """,
        "-Wl,-z,now,-z,relro",
    )
    check(f"""{before}
native = load()
assert has_read(native.look)
assert record(native.search).uncheckable == "a search of folders in C"
""")


def test_a_python_at_a_fixed_address_that_points_at_a_hooked_function_is_observed():
    folder, version = sysconfig.get_config_vars("LIBDIR", "LDVERSION")
    name = f"libpython{version}.so"
    build(
        """
        int Py_BytesMain(int, char **);
        void *volatile kept;
        int look(void) { return access("table", R_OK); }
        int main(int count, char **words) { kept = access; return Py_BytesMain(count, words); }
        """,
        *["-fno-pic", "-no-pie", "-rdynamic", "-Wl,-z,now", f"-Wl,-rpath,{folder}"],
        f"{folder}/{name}",
        output="python",
    )
    script = """
assert has_read(ctypes.CDLL(None).look)
assert has_read(lambda: os.access("table", os.R_OK))
"""
    check(script, "./python", PYTHONHOME=sys.base_prefix, PYTHONPATH=os.pathsep.join(sys.path))


@pytest.mark.parametrize(
    "read",
    [
        "fread(bytes, 1, 1, file)",
        "fgets(bytes, 8, file)",
        "getline(&line, &size, file)",
        'fseek(file, 0, SEEK_SET); fscanf(file, "%1s", bytes)',
        'copy_file_range(fileno(file), 0, open("copy", O_WRONLY | O_CREAT, 0600), 0, 1, 0)',
    ],
)
def test_a_stream_that_was_open_already_counts(read):
    build(f"""
        static FILE *file;
        __attribute__((constructor)) static void start(void) {{ file = fopen("table", "r"); }}
        void row(void) {{ char bytes[8], *line = 0; size_t size = 0; {read}; }}
    """)
    check("assert has_read(load().row)")


@pytest.mark.parametrize(
    ("read", "name"),
    [('setenv("MODE", "a", 0); getenv("MODE")', "MODE"), ("localtime(&(time_t){0})", "TZ")],
)
def test_a_variable_that_libc_reads_for_a_row_counts(read, name):
    build(f"void row(void) {{ {read}; }}")
    check(f"assert has_read(load().row, {name!r})", MODE="b")


def test_what_a_dangling_link_says_counts():
    check("""
def state(text):
    os.symlink(text, "link")
    return record(lambda: os.readlink("link")).__getstate__(), os.unlink("link")
assert state("a") == state("a") != state("b")
""")


def test_a_file_that_becomes_a_folder_changes_a_listing():
    check("""
def state():
    return record(lambda: list(os.scandir())).__getstate__()
before = state()
os.unlink("table")
os.mkdir("table")
assert state() != before
""")


FORK = "void row(void) { if (fork() == 0) _exit(0); wait(0); }"


def test_another_librarys_fork_handlers_may_read():
    build(f"""
        static void look(void) {{ access("table", R_OK); }}
        __attribute__((constructor)) static void start(void) {{ pthread_atfork(look, look, look); }}
        {FORK}
    """)
    check('assert record(load().row).uncheckable == "a child process"')


def test_another_librarys_fork_handler_may_wait_for_a_thread_that_reads():
    build(f"""
        static pthread_t thread;
        static volatile int is_stopping;
        static void *work(void *_) {{ while (!is_stopping) usleep(100); access("table", R_OK); }}
        static void stop(void) {{ is_stopping = 1; pthread_join(thread, 0); }}
        __attribute__((constructor)) static void start(void) {{ pthread_atfork(stop, 0, 0); }}
        void spawn(void) {{ pthread_create(&thread, 0, work, 0); }}
        {FORK}
    """)
    check("""
from ferrow._native import unobserved
native = load()
assert "fork" in record(lambda: (native.spawn(), unobserved(native.row))).uncheckable
""")


def test_a_preloaded_allocator_may_map_memory_on_any_thread():
    build("""
        void *__libc_malloc(size_t);
        void *malloc(size_t size) {
            munmap(mmap(0, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1);
            return __libc_malloc(size);
        }
        static void *work(void *_) { free(malloc(1)); access("table", R_OK); }
        void row(void) { pthread_t it; pthread_create(&it, 0, work, 0); pthread_join(it, 0); }
    """)
    check("assert has_read(load().row)", LD_PRELOAD=os.path.abspath("native.so"))


@pytest.mark.parametrize("hashes", ["gnu", "sysv"])
def test_a_preloaded_wrapper_is_still_called(hashes):
    build(
        """
        int access(const char *name, int mode) {
            int (*next)(const char *, int) = dlsym(RTLD_NEXT, "access");
            return next(name[0] == '@' ? name + 1 : name, mode);
        }
        """,
        f"-Wl,--hash-style={hashes}",
        "-ldl",
    )
    script = """
assert has_read(lambda: os.access("@table", os.R_OK))
assert os.access("@table", os.R_OK)
"""
    check(script, LD_PRELOAD=os.path.abspath("native.so"))


def test_a_thread_may_be_cancelled_in_a_hook():
    # The recorder sleeps, which can be cancelled, when a file has only just been written.
    build("""
        static void *work(void *_) {
            close(creat("fresh", 0600));
            pthread_cancel(pthread_self());
            open("fresh", O_RDONLY);
            abort();
        }
        void row(void) { pthread_t it; pthread_create(&it, 0, work, 0); pthread_join(it, 0); }
    """)
    check('assert has_read(load().row, "fresh")')


EXTENSION = """
#include <Python.h>
long scale(long index) { return index == 13 ? FACTOR : 0; }
PyObject *row(PyObject *_, PyObject *it) { return PyLong_FromLong(scale(PyLong_AsLong(it))); }
static PyMethodDef functions[] = {{"scale", row, METH_O}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "native", 0, -1, functions};
PyObject *PyInit_native(void) { return PyModule_Create(&module); }
"""


@pytest.mark.parametrize(
    ("definition", "reused"),
    [
        ("from native import scale", 40),
        ("import native; scale = lambda index: native.scale(index)", 40),
        ("def scale(index): import native; return native.scale(index)", 40),
        ("scale = load().scale", 0),
    ],
)
def test_rows_of_the_users_own_native_code_are_not_reused_once_it_is_rebuilt(definition, reused):
    script = f"""
import ferrow
{definition}
class Rows:
    def __len__(self): return 40
    def __getitem__(self, index): return scale(index)
rows = ferrow.cached(Rows())
seen = len(rows.cache), list(rows)[13]
assert str(seen) == os.environ["EXPECTED"], (seen, rows.explain())
"""
    for factor in (2, 3):
        build(EXTENSION, f"-DFACTOR={factor}", "-I", sysconfig.get_path("include"))
        check(script, EXPECTED=str((0, factor)))
        check(script, EXPECTED=str((reused, factor)))
