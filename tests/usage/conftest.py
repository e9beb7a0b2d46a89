import itertools
import shlex
import shutil

import pytest
import torch

from accel_backend.frontend import complaints

_constants = itertools.count(1000)


@pytest.fixture
def new_function():
    """Makes functions whose kernels this process has never built."""

    def make():
        constant = next(_constants)
        return lambda x: torch.where(x > 0, x, constant).amax(-1)

    return make


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCEL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def use_compiler(tmp_path, monkeypatch, empty_cache):
    """Sets CC to a script that runs some shell code and then the real compiler."""
    monkeypatch.setattr(complaints, "_warned", set())

    def use(code):
        script = tmp_path / "wrapped-cc"
        script.write_text(f'#!/bin/sh\n{code}\nexec {shlex.quote(shutil.which("cc"))} "$@"\n')
        script.chmod(0o700)
        monkeypatch.setenv("CC", str(script))
        return script

    return use


@pytest.fixture(scope="session")
def tiny_language_model(tmp_path_factory):
    """A folder with an untrained GPT-2 and a tokenizer of single bytes."""
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("tiny-gpt2")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: number for number, token in enumerate(["<|endoftext|>", *alphabet])}
    tokenizer = transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], pad_token="<|endoftext|>")
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"n_positions": 128, "n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 257}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.2)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return str(folder)
