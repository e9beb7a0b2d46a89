"""The benchmark runs, checks and reports. Nothing here depends on a time."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from benchmarks import end_to_end, models, peers, tables, timing
from benchmarks.__main__ import PARTS, choose, main
from benchmarks.contest import Entry, Settings, contest

TRIAL = ["--scale", "0.01", "--rounds", "1"]


@pytest.fixture(autouse=True)
def environment():
    with mock.patch.dict(os.environ):
        yield


def results_of(folder, *arguments):
    status = main([*TRIAL, "--out", str(folder), *arguments])
    return status, json.loads((folder / "results.json").read_text())["parts"]


def test_a_trial_writes_json_a_table_and_plots(tmp_path):
    names = ["workloads/filtered_search", "top_8_of_128/equal", "amax/500000", "tiny_topk"]
    spared = ["--no-inductor", "--without", "onnxruntime", "--without", "openvino"]
    status, parts = results_of(tmp_path, *spared, *names)
    assert status == 0
    search = parts["workloads"]["filtered_search"]
    assert {"eager", "accel", "faiss"} <= search["seconds"].keys()
    assert search["flops"] == 2 * 3 * 2000 * 64
    assert search["roofline_seconds"] > 0
    assert "| filtered_search |" in (tmp_path / "results.md").read_text()
    assert {path.stem for path in tmp_path.glob("*.png")} == {"workloads", "sweep", "scaling"}


@pytest.mark.slow
def test_a_trial_of_every_part_beside_inductor(tmp_path):
    names = ["sampling", "dtype", "amax", "overhead", "topk_sae", "generation"]
    names += ["cache_append", "minilm/1x16", "smollm2/int8"]
    status, parts = results_of(tmp_path, *names)
    assert status == 0
    assert parts.keys() == PARTS.keys()


@pytest.mark.slow
def test_every_serving_workload_passes_its_check(tmp_path):
    status, parts = results_of(tmp_path, "--no-inductor", "serving")
    assert status == 0 and len(parts["serving"]) == 18


def test_a_wrong_result_is_reported_and_not_timed(tmp_path, monkeypatch):
    calls = {"eager": lambda: torch.arange(9), "accel": lambda: torch.arange(9).flip(0)}
    monkeypatch.setitem(PARTS, "sweep", lambda: [Entry("wrong", lambda s: contest(calls, s))])
    status, parts = results_of(tmp_path, "--no-inductor", "sweep")
    assert status == 1
    assert parts["sweep"]["wrong"] == {"error": "WrongResult: result 0 is not eager's"}
    assert "**Failed** in sweep, `wrong`" in (tmp_path / "results.md").read_text()


def test_the_headline_is_over_the_best_peer_that_is_right_and_names_a_loss():
    times = {"eager": 8.0, "inductor": 6.0, "accel": 2.0, "faiss": 1.0, "reading": 0.5}
    calls = dict.fromkeys(("eager", "inductor", "accel"), lambda: torch.ones(1))
    others = {"faiss": lambda: lambda: [[1.0]], "numpy": lambda: lambda: [[2.0]], "openvino": None}
    timings = {name: timing.Timing((each,)) for name, each in times.items()}
    with mock.patch("benchmarks.contest.interleaved", return_value=timings):
        record = contest(calls, Settings(peers=("faiss", "numpy")), peers=others)
    assert (record["speedup"], record["over_best_peer"]) == (3, 0.5)
    report = tables.markdown({"setup": {}, "parts": {"models": {"model": record}}})
    assert "| models | 0.50x | 0.50x | 3.00x |" in report
    assert "accel loses on `model` 0.50x FAISS" in report
    assert "NumPy is left out of `model`: WrongResult" in report


@pytest.mark.slow
def test_every_peer_that_is_installed_does_its_jobs(tmp_path):
    names = ["sampling", "top_p", "sort_rows", "knn_graph", "int8_search", "hamming_search"]
    status, parts = results_of(tmp_path, "--no-inductor", "minilm/1x16", *names)
    records = [record for part in parts.values() for record in part.values()]
    assert status == 0
    assert {name for each in records for name in each["seconds"]} >= set(peers.installed())
    assert not any({"numpy", "faiss"} & each["left_out"].keys() for each in records)


def test_contenders_take_turns():
    order = []
    contenders = {name: lambda name=name: order.append(name) for name in "ab"}
    timings = timing.interleaved(contenders, rounds=3, sample_seconds=1e-12)
    assert order == ["a", "b"] * 5
    assert [len(each.samples) for each in timings.values()] == [3, 3]


def test_peak_memory_counts_what_was_freed_again():
    x = torch.ones(1 << 24)
    if (peak := timing.peak_bytes(lambda: (x + 1).sum(), "cpu")) is None:
        pytest.skip("this system does not tell")
    assert 0.9 * x.nbytes < peak < 1.5 * x.nbytes


def test_names_choose_entries(capsys):
    assert [part for part, _ in choose(["topk_sae"])] == ["models", "training"]
    assert len(choose(["sweep/dtype"])) == 7
    assert set(end_to_end.MODELS) == set(models.MODELS)
    with pytest.raises(SystemExit):
        main(["topk_sea"])
    assert "unknown name 'topk_sea'" in capsys.readouterr().err


def test_the_timing_core_needs_only_torch(pytestconfig):
    code = "import sys, benchmarks.timing; sys.exit('accel_backend' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=pytestconfig.rootpath, check=True)
