"""Each example compares its results with eager's. Here it also proves that its kernels ran."""

import pytest
import transformers
from torch._dynamo.utils import counters

from examples import (
    custom_operator,
    generate,
    moe_layer,
    next_token,
    semantic_search,
    train_autoencoder,
)
from tests.harness import traced


def kernels_run_by(main, *arguments):
    with traced() as trace:
        main(*arguments)
    return [set(launch.program.kernel.ops) for launch in dict.fromkeys(trace.ran)]


def have(kernels, *ops):
    return any({f"aten.{op}" for op in ops} <= kernel for kernel in kernels)


def language_models(name):
    """A tiny untrained model, and with --slow the real one."""
    return pytest.mark.parametrize(
        "model", ["tiny", pytest.param(name, marks=pytest.mark.slow)], indirect=True
    )


@pytest.fixture
def model(request, tiny_language_model):
    if request.param == "tiny":
        return tiny_language_model
    try:
        transformers.AutoConfig.from_pretrained(request.param)
    except OSError:
        pytest.skip(f"{request.param} cannot be downloaded")
    return request.param


@language_models("distilbert/distilgpt2")
def test_next_token(model, capsys):
    assert have(kernels_run_by(next_token.main, ["--model", model]), "topk")
    printed = capsys.readouterr().out
    assert "The tokens are eager's." in printed
    assert "built-in" not in printed


def test_next_token_without_its_model(tmp_path, capsys):
    assert have(kernels_run_by(next_token.main, ["--model", str(tmp_path / "none"), "Hi"]), "topk")
    printed = capsys.readouterr().out
    assert "Running a small built-in model instead" in printed
    assert "The tokens are eager's." in printed


@language_models("distilbert/distilgpt2")
def test_serving_is_one_graph_that_samples_and_writes_its_cache(model, capsys):
    counters.clear()
    kernels = kernels_run_by(generate.main, ["--model", model, "--tokens", "6"])
    assert have(kernels, "sort") and (have(kernels, "index_copy_") or have(kernels, "index_copy"))
    assert counters["stats"]["unique_graphs"] == 1
    assert "The tokens are eager's." in capsys.readouterr().out


@pytest.mark.slow
@language_models("distilbert/distilgpt2")
def test_generate_needs_at_most_8_graphs(model):
    arguments = ["--model", model, "--beams", "4"]
    counters.clear()
    assert have(kernels_run_by(generate.main, arguments), "native_layer_norm")
    assert 1 <= counters["stats"]["unique_graphs"] <= 8


@language_models("sentence-transformers/all-MiniLM-L6-v2")
def test_semantic_search(model):
    assert have(kernels_run_by(semantic_search.main, model), "mm", "topk")


def test_moe_layer():
    assert have(kernels_run_by(moe_layer.main), "mm", "_softmax", "topk")


def test_train_autoencoder(capsys):
    assert have(kernels_run_by(train_autoencoder.main), "topk")
    assert int(capsys.readouterr().out.split("fell to ")[1].partition("%")[0]) < 20


@pytest.mark.parametrize("target", ["cpu", "triton", "nki"])
def test_custom_operator(target):
    (kernel,) = kernels_run_by(custom_operator.main, target)
    assert have([kernel], "tanh", "topk")
