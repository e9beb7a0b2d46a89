"""The manual's Python runs, and its links lead somewhere.

A page's blocks run in order, as one module. One that cannot run here, for want of a device, has a
comment such as `<!-- not run: needs a GPU -->` on the line above it.
"""

import dataclasses
import logging
import re
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch

import accel_backend
import accel_backend.nki
from accel_backend import options
from accel_backend.runtime import Runtimes
from lowering.rules import RULES
from tests.harness import check

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCK = re.compile(r"^(<!-- not run: .*? -->\n)?```python\n(.*?)^```", re.M | re.S)


def program(page):
    """The page's Python, with each line where the page has it."""
    text, code = page.read_text(), ""
    for block in BLOCK.finditer(text):
        if not block[1]:
            code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n")) + block[2]
    return code


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run_page(name):
        script = tmp_path / name.replace(".md", "_md.py")
        script.write_text(program(PAGES[name]))
        return runpy.run_path(str(script))

    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(RULES):
        yield run_page
    logging.getLogger("accel_backend").setLevel(logging.NOTSET)


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if program(page)])
def test_the_python_runs(name, run, recwarn):
    run(name)
    assert not [each for each in recwarn if "accel is running" in str(each.message)]


def test_the_toy_target_works(run):
    runtime = run("extending.md")["open_runtime"](None, None)
    with mock.patch.object(Runtimes, "__missing__", lambda *_: runtime):
        trace = check(lambda x: x.softmax(-1).topk(2), (torch.randn(3, 9),), target="auto")
    assert [kernel.target for kernel in trace.report.kernels] == ["toy"]


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PAGES[name]
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        assert not anchor or anchor in anchors(linked), f"{path}#{anchor}"


def test_the_interface_page_lists_every_public_name():
    report = accel_backend.explain(lambda x: x.lgamma().amax(), torch.ones(3))
    fields = (field.name for field in dataclasses.fields(options.Options))
    names = [*accel_backend.__all__, *accel_backend.nki.__all__, *fields]
    names += [*options.TARGETS, *options.MODES]
    for each in (report, *report.kernels, *report.fallbacks):
        names += [name for name in dir(each) if not name.startswith("_")]
    text = PAGES["interface.md"].read_text()
    assert not [name for name in names if not re.search(rf'[`."]{name}\b', text)]
