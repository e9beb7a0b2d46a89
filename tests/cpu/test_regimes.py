import os
import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from accel_backend.runtime import cpu
from accel_backend.runtime.cpu import compiler
from tests.cpu.regimes import REGIMES, run, whole


@pytest.fixture
def plan_for(monkeypatch):
    """Plans for another machine than this one, whose kernels must be right here too."""
    host_machine = cpu.host_machine

    def change(**settings):
        settings["library_types"] = frozenset()
        monkeypatch.setattr(cpu, "host_machine", lambda i: replace(host_machine(i), **settings))

    return change


@pytest.mark.parametrize("name", REGIMES)
def test_regime(name, instructions, plan_for):
    plan_for(threads=2, cache_bytes=512 << 10)
    regime = REGIMES[name]
    assert regime.mark in run(*regime.build(), regime.exact)


def test_a_network_ranks_only_its_own_part_of_a_split_row(instructions, plan_for):
    """Every score is negative, so it would lose to whatever lay in scratch memory beyond a part."""
    plan_for(threads=16, cache_bytes=512 << 10)
    queries, corpus = whole((9, 16)).abs() + 1, whole((5000, 16)) - 5
    source = run(lambda q, c: (q @ c.T).topk(5), [queries, corpus])
    assert "_of_lanes(" in source[: source.index("#define ARGUMENTS")] and "_partial" in source


def test_a_mask_picks_a_row_and_also_selects(instructions):
    def fn(a, b, first, second, table):
        mask = (a > 0) & (b > 0)
        return torch.where(mask[:, None], table[torch.where(mask, first, second)], -1.5)

    assert "in_range(" in run(fn, [*whole((2, 50)), *torch.randint(9, (2, 50)), whole((9, 64))])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", REGIMES)
def test_regime_at_other_sizes_and_on_other_machines(name, seed, instructions, plan_for):
    chance = random.Random(f"{name} {seed} {instructions.name}")
    plan_for(threads=chance.choice([1, 3, 16]), cache_bytes=chance.choice([64, 256, 1024]) << 10)
    regime = REGIMES[name]
    fn, tensors = regime.build(lambda size: max(round(size * chance.uniform(0.4, 1.8)), 2))
    run(fn, tensors, regime.exact, dynamic=seed % 2 == 1)


@pytest.mark.parametrize(
    "chosen",
    [
        "portable and (turned or kept)",
        *(pytest.param(build, marks=pytest.mark.slow) for build in ("portable", "AVX")),
    ],
)
def test_regimes_under_address_sanitizer(chosen, tmp_path):
    command = compiler.command()
    found = subprocess.run(
        [*command, "-print-file-name=libasan.so"], capture_output=True, text=True
    )
    if not os.path.isabs(library := found.stdout.strip()):
        pytest.skip("the compiler has no libasan")
    environment = os.environ | {
        "CC": " ".join([*command, "-fsanitize=address"]),
        "LD_PRELOAD": f"{library} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0",
        "ACCEL_CACHE_DIR": str(tmp_path),
    }
    tests = [f"{__file__}::test_regime", "-k", chosen, "--slow", "-qs", "-p", "no:cacheprovider"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *tests], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-5000:]
    assert any(b"__asan_report" in path.read_bytes() for path in tmp_path.rglob("*.so"))


@pytest.mark.slow
def test_more_than_two_to_the_31_elements():
    x = torch.zeros(2**31 + 1000, dtype=torch.int8)
    x[[5, 2**31 + 7, 2**31 + 900]] = torch.tensor([1, 3, 2], dtype=torch.int8)

    def fn(x):
        return x.topk(3), x.view(-1, 8)[-200:].amax(1), x.amax(), x > 1

    (values, positions), tail, peak, flags = torch.compile(
        fn, backend="accel", options={"strict": True}
    )(x)
    assert values.tolist() == [3, 2, 1] and positions.tolist() == [2**31 + 7, 2**31 + 900, 5]
    assert torch.equal(tail, x.view(-1, 8)[-200:].amax(1)) and peak == 3
    assert torch.equal(flags, x > 1)
