"""The pages of the manual, and their fenced blocks."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[3]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
_FENCED = re.compile(r"^ *(```+|~~~+)([^\n]*)\n(.*?)^ *\1$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    kind: str
    code: str
    line: int

    @property
    def file(self) -> str | None:
        """The file that the reader saves this block as, if its first line names one."""
        named = re.match(r"(?:#|//) ([\w/]+\.(?:py|rs|c))\n", self.code)
        return named and named[1]


def blocks(page: str, kind: str | None = None) -> list[Block]:
    text = PAGES[page]
    found = (Block(it[2], it[3], text.count("\n", 0, it.start(3))) for it in _FENCED.finditer(text))
    return [block for block in found if kind in (None, block.kind)]


def pages_with(kind: str) -> list[str]:
    return [page for page in PAGES if any(not it.file for it in blocks(page, kind))]


def shell_script(page: str) -> str:
    """What a reader of the page does at the shell: run its commands, and save its files."""
    steps = (
        f"cat >{it.file} <<'END_OF_FILE'\n{it.code}END_OF_FILE\n" if it.file else it.code
        for it in blocks(page)
        if it.file or it.kind == "sh"
    )
    return "".join(steps)


def prose(page: str) -> str:
    return _FENCED.sub("", PAGES[page])
