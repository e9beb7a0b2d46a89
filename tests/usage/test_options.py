import logging

import pytest
import torch

import accel_backend


def top(x):
    return x.topk(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stritc": True}, "option 'stritc'.*'target', 'strict', 'verify'"),
        ({"target": "tpu"}, "target 'tpu'.*'auto', 'cpu', 'triton', 'nki'"),
        ({"strict": "no"}, "'strict' takes True or False, not 'no'"),
    ],
)
def test_a_bad_option_is_named_with_the_valid_ones(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        accel_backend.explain(top, torch.randn(3, 5), options=options)
    with pytest.raises(Exception, match=message):
        torch.compile(top, backend="accel", options=options)(torch.randn(3, 5))


def test_an_unknown_mode_is_named():
    with pytest.raises(Exception, match=r"mode 'fast'.*'max-autotune'"):
        torch.compile(top, backend="accel", mode="fast")(torch.randn(3, 5))


def test_strict_raises_for_a_refused_select_and_names_its_line():
    def fn(mask, x):
        return torch.where(mask, x, 2 * x)

    inputs = (torch.rand(4) > 0.5, torch.randn(4, dtype=torch.complex64))
    assert torch.compile(fn, backend="accel")(*inputs).equal(fn(*inputs))
    with pytest.raises(
        accel_backend.UnsupportedError, match=r"aten.where at .*test_options.py:\d+"
    ):
        torch.compile(fn, backend="accel", options={"strict": True})(*inputs)


def test_the_public_names():
    assert accel_backend.__all__ == [
        "MismatchError",
        "UnsupportedError",
        "explain",
        "register_rule",
    ]


def test_logging_gives_the_report_and_then_the_source(caplog):
    with caplog.at_level(logging.DEBUG, logger="accel_backend"):
        torch.compile(top, backend="accel")(torch.randn(3, 5))
    (kernel,) = accel_backend.explain(top, torch.randn(3, 5)).kernels
    (report,) = (record.message for record in caplog.records if record.levelname == "INFO")
    assert "forward graph planned" in report
    assert kernel.name in report
    assert kernel.source in caplog.text


def test_compiling_is_silent(capfd, recwarn):
    torch.compile(top, backend="accel")(torch.randn(3, 5))
    assert capfd.readouterr() == ("", "")
    assert not [warning for warning in recwarn if "accel" in str(warning.message)]
