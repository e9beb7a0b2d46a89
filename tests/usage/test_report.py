import re
import runpy
import subprocess
import sys
from html.parser import HTMLParser
from itertools import combinations

import networkx as nx
import pytest
import torch
import torch.nn.functional as F

import accel_backend
from accel_backend.tools.drawing import BOX_HEIGHT, draw
from tests.harness import explain

WITHOUT_ACCEL = """
import runpy, sys
sys.modules["accel_backend"] = sys.modules["lowering"] = None
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def search(queries, corpus, allowed):
    return torch.where(allowed, queries @ corpus.T, -torch.inf).topk(3)


def search_inputs():
    return torch.randn(5, 16), torch.randn(90, 16), torch.rand(90) > 0.3


def mixed(x, mask):
    x = F.conv2d(x, x, padding=4)
    return torch.where(mask, torch.lgamma(x), 0.0).topk(2)  # <b>not bold</b>


def saved(folder, fn, *inputs, target="cpu"):
    report = explain(fn, *inputs, target=target)
    report.save(folder)
    scripts = sorted(folder.glob("*.py"))
    assert len(scripts) == len(report.kernels) > 0
    for script, kernel in zip(scripts, report.kernels):
        assert script.name.endswith(f"_{kernel.name}.py")
    return scripts


@pytest.mark.parametrize("target", ["cpu", "triton"])
def test_a_saved_kernel_runs_and_checks_itself_without_accel(target, tmp_path):
    folder = tmp_path / "a $folder with 'quotes'"
    *_, script = saved(folder, search, *search_inputs(), target=target)
    command = [sys.executable, "-c", WITHOUT_ACCEL, script]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "agrees with PyTorch" in finished.stdout, finished.stderr


def test_a_saved_nki_kernel_runs_on_the_simulator(tmp_path, capsys):
    from accel_backend.nki import simulated

    *_, script = saved(tmp_path, search, *search_inputs(), target="nki")
    with simulated():
        runpy.run_path(str(script), run_name="__main__")
    assert "agrees with PyTorch" in capsys.readouterr().out


def test_a_saved_check_can_fail(tmp_path):
    *_, script = saved(tmp_path, search, *search_inputs())
    script.write_text(script.read_text().replace("float('-inf')", "float('inf')", -1))
    with pytest.raises(SystemExit, match=r"elements of result \d differ"):
        runpy.run_path(str(script), run_name="__main__")


def test_kernels_that_pass_on_partial_results_are_checked_together(tmp_path, capsys):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        scripts = saved(tmp_path, lambda x: x.amax(), torch.randn(1 << 21))
    finally:
        torch.set_num_threads(threads)
    for script in scripts:
        runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out.count("agrees with PyTorch") == len(scripts) == 2


def test_made_up_indices_are_in_range_and_roots_are_real(tmp_path):
    def fn(table, rows, variance):
        return (table[rows - 20] * variance.rsqrt()).amax(-1)

    (script,) = saved(tmp_path, fn, torch.randn(7, 8), torch.randint(20, 27, (50,)), torch.rand(8))
    names = runpy.run_path(str(script))
    assert names["run_kernels"](*names["example_inputs"]())[0].isfinite().all()


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, tag, name):
        return [found[name] for each, found in self.tags if each == tag and name in found]


def test_the_page_draws_kernels_fallbacks_reasons_and_source(tmp_path):
    report = explain(mixed, torch.rand(1, 2, 4, 8), torch.rand(9) > 0.5, target="cpu")
    report.save(tmp_path)
    html = (tmp_path / "report.html").read_text()
    page = Page(html)
    kinds = sorted(page.values("rect", "class"))
    assert kinds == ["fallback", "kernel", "library", *["tensor"] * 4]
    assert len(page.values("path", "d")) == 6
    assert page.values("a", "href") == [f"#{name}" for name in page.values("section", "id")]
    (kernel,), (fallback,) = report.kernels, report.fallbacks
    for text in (kernel.source, fallback.op, fallback.reason, fallback.location, "<b>not bold</b>"):
        assert text in page.text
    assert not re.search(r"<b>|<script|<link|src=|url\(", html)


def test_a_report_with_no_kernel_can_be_saved(tmp_path):
    for number, fn in enumerate([lambda x: x, lambda x: x.t(), torch.lgamma]):
        accel_backend.explain(fn, torch.rand(2, 3)).save(str(tmp_path / str(number)))
        assert [path.name for path in (tmp_path / str(number)).iterdir()] == ["report.html"]


def test_boxes_do_not_overlap_and_edges_run_downwards():
    graph = nx.DiGraph((a, b) for a, b in nx.gnp_random_graph(40, 0.1, seed=0).edges)
    widths = {box: 40 + 3 * box for box in graph}
    drawing = draw(graph, widths)
    for a, b in graph.edges:
        assert drawing.corners[a][1] + BOX_HEIGHT < drawing.corners[b][1]
    for (a, (ax, ay)), (b, (bx, by)) in combinations(drawing.corners.items(), 2):
        assert ay != by or ax + widths[a] < bx or bx + widths[b] < ax
    assert all(0 <= x <= drawing.width - widths[box] for box, (x, _) in drawing.corners.items())


def test_explain_builds_nothing(use_compiler, empty_cache):
    use_compiler("exit 1")
    assert accel_backend.explain(search, *search_inputs()).kernels
    assert not list(empty_cache.rglob("*.so"))
