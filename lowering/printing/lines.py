"""The lines of a function body, in any language that is indented."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

INDENT = "    "


class Lines:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 0
        self._names: Counter[str] = Counter()

    def __call__(self, text: str) -> None:
        self.lines += [INDENT * self._depth + line for line in text.strip("\n").splitlines()]

    def name(self, stem: str) -> str:
        """One that is not in use yet."""
        self._names[stem] += 1
        return f"{stem}{self._names[stem] - 1}"

    @contextmanager
    def indented(self, opening: str, closing: str = "") -> Iterator[None]:
        self(opening)
        self._depth += 1
        yield
        self._depth -= 1
        self(closing)
