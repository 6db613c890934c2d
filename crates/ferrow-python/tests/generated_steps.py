"""The ways in which a generated pipeline can read a value. See `generated_programs`."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Step:
    """In each text `@` is the step's number, `VALUE` what it reads and `NOISE` what it must not."""

    #: An expression in a method that has the row's `index`, and the lines before it.
    read: str
    before: str = ""
    #: Lines of the script, of the data set's class and of its `__init__`.
    top: str = ""
    member: str = ""
    init: str = ""
    #: By name. `PARITY` in a name is that of the value, so that the file comes and goes.
    files: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    #: A statement that changes the value once the data set `data` is wrapped.
    change: str = ""
    #: Whether nobody can tell what it leaves unread, so that the noise may start another cache.
    is_opaque: bool = False


def configured(make, read, change, top=""):
    return Step(read, top=top, init=f"self.cfg@ = {make}", change=change)


def from_file(read, **parts):
    change = "Path('data/@.txt').write_text('VALUE')"
    return Step(read, files={"data/@.txt": "VALUE"}, change=change, **parts)


def from_variable(read, **parts):
    variables = {"SETTING@": "VALUE", "UNREAD@": "NOISE"}
    return Step(read, variables=variables, change="os.environ['SETTING@'] = 'VALUE'", **parts)


def from_helper(read, **parts):
    source = "SIZE = VALUE\ndef size():\n    return SIZE\n"
    change = "import helper@; helper@.SIZE = VALUE"
    return Step(read, files={"helper@.py": source}, change=change, **parts)


NAMESPACE, DICT = "SimpleNamespace(size=VALUE, lr=NOISE)", "{'size': VALUE, 'lr': NOISE}"
SET_ATTRIBUTE, SET_KEY = "data.cfg@.size = VALUE", "data.cfg@['size'] = VALUE"
CONFIG = "@dataclass\nclass Config@:\n    size: int\n    lr: int"

STATE = {
    "attribute": Step("self.a@", init="self.a@, self.lr@ = VALUE, NOISE", change="data.a@ = VALUE"),
    "private attribute": Step(
        "self.__a@", init="self.__a@ = VALUE", change="data._Rows__a@ = VALUE", is_opaque=True
    ),
    "computed name": Step("getattr(self, 'a' + str(@))", init="self.a@ = VALUE", is_opaque=True),
    "late attribute": Step("getattr(self, 'a@', VALUE)", change="data.a@ = VALUE"),
    "property": Step(
        "self.p@.size",
        member="@property\ndef p@(self):\n    return self.cfg@",
        init=f"self.cfg@ = {NAMESPACE}",
        change=SET_ATTRIBUTE,
    ),
    "class attribute": Step("self.A@", member="A@, LR@ = VALUE, NOISE", change="Rows.A@ = VALUE"),
    "hidden class attribute": Step("self.A@", member="A@ = VALUE", change="data.A@ = VALUE"),
    "attribute of its type": Step("type(self).A@", member="A@ = VALUE", change="Rows.A@ = VALUE"),
    "namespace": configured(NAMESPACE, "self.cfg@.size", SET_ATTRIBUTE),
    "dataclass": configured("Config@(VALUE, NOISE)", "self.cfg@.size", SET_ATTRIBUTE, CONFIG),
    "new config": configured(NAMESPACE, "self.cfg@.size", f"data.cfg@ = {NAMESPACE}"),
    "dict": configured(DICT, "self.cfg@['size']", SET_KEY),
    "dict's default": configured("{'lr': NOISE}", "self.cfg@.get('size', VALUE)", SET_KEY),
    "whole dict": configured("{'size': VALUE}", "sum(self.cfg@.values())", SET_KEY),
    "keywords": configured("{'size': VALUE}", "(lambda size: size)(**self.cfg@)", SET_KEY),
    "argument": configured(
        DICT, "size@(self.cfg@)", SET_KEY, "def size@(cfg):\n    return cfg['size']"
    ),
    "alias": Step(
        "cfg@.size", "cfg@ = self.cfg@", init=f"self.cfg@ = {NAMESPACE}", change=SET_ATTRIBUTE
    ),
    "formatted": configured(
        "SimpleNamespace(size=VALUE)", "'{0.size}'.format(self.cfg@)", SET_ATTRIBUTE
    ),
    "list": Step(
        "self.a@[index]",
        init="self.a@ = [0] * ROWS; self.a@[RARE] = VALUE",
        change="data.a@[RARE] = VALUE",
    ),
    "array": Step(
        "int(self.a@[index])",
        init="self.a@ = np.zeros(ROWS); self.a@[RARE] = VALUE",
        change="data.a@[RARE] = VALUE",
    ),
    "tensor": Step(
        "int(self.a@[index])",
        init="self.a@ = torch.zeros(ROWS); self.a@[RARE] = VALUE",
        change="data.a@[RARE] = VALUE",
    ),
    "set": Step("max(self.a@)", init="self.a@ = {0, VALUE}", change="data.a@.add(VALUE)"),
    "global": Step("G@", top="G@, LR@ = VALUE, NOISE", change="globals()['G@'] = VALUE"),
    "global dict": Step("G@['size']", top=f"G@ = {DICT}", change="G@['size'] = VALUE"),
    "closure": Step(
        "get@()",
        top="def make@(size):\n    def put(new):\n        nonlocal size\n        size = new\n"
        "    return lambda: size, put\nget@, put@ = make@(VALUE)",
        change="put@(VALUE)",
    ),
    "partial": Step(
        "self.f@()", init="self.f@ = partial(abs, VALUE)", change="data.f@ = partial(abs, VALUE)"
    ),
    "callable": Step(
        "self.f@()",
        top="class Get@:\n    def __call__(self):\n        return self.size",
        init="self.f@ = Get@(); self.f@.size, self.f@.lr = VALUE, NOISE",
        change="data.f@.size = VALUE",
    ),
}

CODE = {
    "literal": Step("VALUE"),
    "function": Step(
        "f@()", top="def f@():\n    return VALUE", change="globals()['f@'] = lambda: VALUE"
    ),
    "default": Step(
        "f@()", top="def f@(size=VALUE):\n    return size", change="f@.__defaults__ = (VALUE,)"
    ),
    "method": Step(
        "self.m@()",
        member="def m@(self):\n    return VALUE\ndef unused@(self):\n    return NOISE",
        change="Rows.m@ = lambda self: VALUE",
    ),
    "decorated": Step(
        "f@()",
        top="def add@(f):\n    return wraps(f)(lambda: f() + VALUE)\n"
        "@add@\ndef f@():\n    return 1",
    ),
    "registry": Step(
        "TABLE@[self.kind@]()", top="TABLE@ = {'a': lambda: VALUE}", init="self.kind@ = 'a'"
    ),
    "new object": Step(
        "Box@().size", top="class Box@:\n    def __init__(self):\n        self.size = VALUE"
    ),
    "helper's global": from_helper("helper@.SIZE", top="import helper@"),
    "helper's function": from_helper("size@()", top="from helper@ import size as size@"),
    "import in a method": from_helper("helper@.size()", before="import helper@"),
    "name imported in a method": from_helper("SIZE", before="from helper@ import SIZE"),
    "import by name": Step(
        "importlib.import_module('helper' + str(@)).SIZE",
        files={"helper@.py": "SIZE = VALUE"},
        is_opaque=True,
    ),
    "setting of a module imported by name": Step(
        "importlib.import_module('helper' + str(@)).SIZE",
        top="import helper@; helper@.SIZE = VALUE",
        files={"helper@.py": "SIZE = 0"},
        is_opaque=True,
    ),
    "setting behind an import in a method": Step(
        "size@()",
        before="from package@.late import size as size@",
        top="import package@.settings; package@.settings.SIZE = VALUE",
        files={
            "package@/__init__.py": "",
            "package@/settings.py": "SIZE = 0",
            "package@/late.py": "from . import settings\ndef size():\n    return settings.SIZE",
        },
        change="package@.settings.SIZE = VALUE",
    ),
    "reloaded": Step(
        "f@()", top="def f@():\n    return VALUE", change="f@.__code__ = (lambda: VALUE).__code__"
    ),
}

FILES = {
    "listed file": from_file(
        "self.paths@[0].read_text()", init="self.paths@ = [Path('data/@.txt')]"
    ),
    "file read at the start": from_file("self.a@", init="self.a@ = Path('data/@.txt').read_text()"),
    "file read by NumPy": from_file("int(np.loadtxt('data/@.txt'))"),
    "derived name": Step(
        "Path(f'data/@/{index if index == RARE else 0}.txt').read_text()",
        files={"data/@/0.txt": "0", "data/@/RARE.txt": "VALUE"},
    ),
    "absent file": Step("os.path.exists('data/@-1')", files={"data/@-PARITY": ""}),
    "file's size": Step("os.path.getsize('data/@.txt')", files={"data/@.txt": "DOTS"}),
    "listing": Step("sorted(os.listdir('data/@'))", files={"data/@/VALUE": ""}),
    "pattern": Step("glob.glob('data/@/*/*.txt')", files={"data/@/inner/VALUE.txt": ""}),
    "lru_cache": from_file(
        "read@()", top="@lru_cache\ndef read@():\n    return Path('data/@.txt').read_text()"
    ),
    "cached_property": from_file(
        "self.p@",
        member="@cached_property\ndef p@(self):\n    return Path('data/@.txt').read_text()",
    ),
    "memo": from_file(
        "self.memo@[0]",
        before="if 0 not in self.memo@:\n    self.memo@[0] = Path('data/@.txt').read_text()",
        init="self.memo@ = {}",
    ),
    "lazy handle": from_file(
        "os.pread(HANDLES@[0].fileno(), 9, 0).decode()",
        before="if not HANDLES@:\n    HANDLES@.append(open('data/@.txt', 'rb'))",
        top="HANDLES@ = []",
    ),
    "open handle": from_file(
        "os.pread(FILE@.fileno(), 9, 0).decode()", top="FILE@ = open('data/@.txt', 'rb')"
    ),
    "mapped file": from_file(
        "bytes(MAP@).decode()", top="MAP@ = np.memmap('data/@.txt', mode='r')"
    ),
}

VARIABLES = {
    "variable": from_variable("os.environ['SETTING@']"),
    "expanded variable": from_variable("os.path.expandvars('$SETTING@')"),
    "unset variable": Step("os.getenv('FLAG@_1', '')", variables={"FLAG@_PARITY": "on"}),
    "variable read on import": from_variable("G@", top="G@ = os.getenv('SETTING@')"),
}

RANDOM = {
    "Python's generator": Step("random.random()"),
    "NumPy's generator": Step("np.random.rand()"),
    "torch's generator": Step("torch.rand(()).item()"),
    "own generator": Step("self.rng@.random()", init="self.rng@ = np.random.default_rng(VALUE)"),
    "initial seed": Step("random.Random(torch.initial_seed() + index).random()"),
    "worker's seed": Step("getattr(get_worker_info(), 'seed', 0) % 1000"),
    "worker's id": Step("getattr(get_worker_info(), 'id', -1)"),
}

REPEATABLE = STATE | CODE | FILES | VARIABLES
REPEATABLE["seeded by its index"] = Step("random.Random(VALUE + index).random()")
STEPS = REPEATABLE | RANDOM
