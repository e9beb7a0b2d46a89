"""The check that source stays within NKI's part of Python."""

import textwrap
from pathlib import Path

import pytest

from lowering.targets.nki import library
from tests.nki.subset import SubsetError, Violation, check_subset, violations

ACCEPTED = """
import math

import nki
import nki.language as nl

LOWEST = -2147483648

def helper(tile: nl.NkiTensor, scale: tuple[int, list] = (1, [])):
    return {"tile": tile, "fill": float("-inf")}

@nki.jit
def kernel(x):
    rows, width = x.shape
    assert rows > 0, f"{rows} rows"
    for start in range(0, math.ceil(width / 8)):
        if start == 3:
            continue
        count = min(8, width - start) if start else len(x.shape)

    def body(i):
        helper(x[nl.ds(i, count)])

    nl.fori_loop(0, rows, body, step=8)
    return x
"""


def test_accepted_constructs():
    assert violations(ACCEPTED) == []


@pytest.mark.parametrize(
    ("statement", "construct"),
    [
        ("y = [i for i in x]", "a comprehension"),
        ("y = max(i for i in x)", "a generator"),
        ("yield x", "a generator"),
        ("y = lambda: 1", "lambda"),
        ("try: pass\nfinally: pass", "try"),
        ("with x: pass", "with"),
        ("y = x is None", "`is` or `is not`"),
        ("for a, b in x: pass", "unpacking in a for target"),
        ("while x: pass\nelse: pass", "else on a loop"),
        ("y = x.bit_length()", "the int method bit_length"),
        ("y = 2147483648", "2147483648, which does not fit a 32-bit int"),
        ("y = 1e39", "1e+39, which does not fit a 32-bit float"),
        ("y = {1: x}", "a dict whose keys are not str"),
        ('y = float("nan")', "a NaN constant, which it may read as 0"),
        ("y = {x}", "a set"),
        ("y = sorted(x)", "the builtin sorted"),
        ("y = math.prod(x)", "math.prod"),
        ("f(*x)", "unpacking with *"),
        ("f(**x)", "unpacking with **"),
        ("import os", "an import inside a function"),
        ("def g(*, a): pass", "keyword-only parameters"),
        ("def g(*a): pass", "*args or **kwargs"),
        ("def g(): return g()", "a nested function other than as a loop's body"),
        ("def g(): return g", "a nested function other than as a loop's body"),
    ],
)
def test_refused_construct(statement, construct):
    source = "def f(x):\n" + textwrap.indent(statement, "    ")
    assert violations(source) == [Violation(2, construct)]


def test_error_quotes_every_line():
    source = "import neuronxcc.nki as nki\n@nki.jit(mode='simulation')\ndef f(x): return x\n"
    with pytest.raises(SubsetError) as error:
        check_subset(source, "old.py")
    assert str(error.value).splitlines() == [
        "old.py:1: NKI does not accept the legacy neuronxcc dialect",
        "    import neuronxcc.nki as nki",
        "old.py:3: NKI does not accept a decorator other than a bare @nki.jit",
        "    def f(x): return x",
    ]


def test_library_is_within_the_subset():
    modules = list(Path(library.__file__).parent.glob("[!_]*.py"))
    assert modules
    assert {path.name: found for path in modules if (found := violations(path.read_text()))} == {}
