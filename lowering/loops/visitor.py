"""The base of whatever goes through loops in order: the printers, the verifier, the interpreter."""

import re
from collections.abc import Iterable
from functools import cache

from lowering.loops.nodes import Statement


class Visitor:
    """Calls the method that is named after each statement: `run_loop` for a `RunLoop`."""

    def visit(self, body: Iterable[Statement]) -> None:
        for statement in body:
            getattr(self, _method_name(type(statement).__name__))(statement)


@cache
def _method_name(kind: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z])", "_", kind).lower()
