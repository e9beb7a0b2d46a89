import importlib.metadata
import re

import pytest
import torch

from accel_backend.cli import main
from accel_backend.runtime import cache


class Router(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = torch.nn.Linear(16, 8)

    def forward(self, x, *, scale):
        return self.gate(torch.lgamma(x) * scale).softmax(-1).topk(2).indices


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "my router.pt2"
    program = torch.export.export(Router(), (torch.rand(5, 16),), {"scale": torch.rand(16)})
    torch.export.save(program, path)
    return str(path)


def test_the_command_is_installed():
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="accel")
    assert script.load() is main


def test_explain_reports_an_exported_program_with_its_own_lines(exported, tmp_path, capsys):
    assert main(["explain", exported, "--target", "cpu", "--save", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"fused_\w*topk\w* +cpu", printed)
    assert re.search(r"aten.lgamma +it has no rule +.*test_cli.py:\d+", printed)
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize("kind", ["missing", "folder", "text", "tensor"])
def test_explain_says_what_is_wrong_with_a_file(kind, tmp_path, capsys):
    (tmp_path / "folder").mkdir()
    (tmp_path / "text").write_text("hello")
    torch.save(torch.ones(2), tmp_path / "tensor")
    assert main(["explain", str(tmp_path / kind)]) == 1
    assert re.search(f"accel: .*{kind}", capsys.readouterr().err)


def test_cache_shows_and_clears_only_its_own_entries(empty_cache, capsys):
    entry = cache.fetch(["one"], ".so", lambda path: path.write_bytes(bytes(1 << 19)))
    others = [empty_cache / "notes.txt", entry.with_name("notes.txt")]
    for other in others:
        other.write_text("mine")
    assert main(["cache"]) == 0
    assert f"{empty_cache}/kernels: 1 entries, 0.5 MiB" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0
    assert not entry.exists()
    assert all(other.exists() for other in others)


def test_doctor_tries_every_target(capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert re.findall(r"^(\w+): works$", printed, re.M) == ["cpu", "triton", "nki"], printed


def test_doctor_says_what_to_install(monkeypatch, empty_cache, capsys):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert "cpu: does not work" in printed
    assert "no-such-compiler cannot be run" in printed
    assert "install gcc or clang" in printed
