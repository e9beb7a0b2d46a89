"""Times the host's part of a Triton launch, with a driver that does nothing.

Run it on the stand-in GPU: python -m tests.standin_gpu -m benchmarks.launches
"""

import sys
from functools import partial
from unittest import mock

import torch

from accel_backend.runtime.triton import launcher
from accel_backend.torch_compat import empty_strided_cuda
from benchmarks.timing import Call, interleaved
from tests.standin_gpu import build, device


def route(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return logits.softmax(-1).topk(8)


def contenders(logits: torch.Tensor) -> dict[str, Call]:
    """Ways to run one kernel, which has one input and two results."""
    compiled = torch.compile(route, backend="accel", options={"strict": True})
    with (
        mock.patch.object(launcher, "load", wraps=launcher.load) as load,
        mock.patch.object(launcher, "gpu_launcher", wraps=launcher.gpu_launcher) as built,
    ):
        buffers = logits, *compiled(logits)
    (binary, index), (blueprint, _) = load.call_args.args, built.call_args.args
    stream, addresses = torch.cuda.current_stream().cuda_stream, [x.data_ptr() for x in buffers]
    settings = 1, 1, 1, stream, binary.function, binary.packed_metadata, None, None, None
    layouts = [(tuple(x.shape), x.stride(), x.dtype) for x in buffers[1:]]
    return {
        "The compiled kernel, given addresses": partial(binary.run, *settings, *addresses),
        "Allocating its two results": lambda: [empty_strided_cuda(*each) for each in layouts],
        "accel's launch, with its results": partial(
            launcher.gpu_launcher(blueprint, index), logits
        ),
        "The same by `torch.empty` and Triton's dispatch": partial(
            blueprint.module().launch, logits
        ),
        "The whole call, through Dynamo and AOTAutograd": partial(compiled, logits),
    }


@torch.no_grad()
def main() -> None:
    if not build.is_preloaded():
        sys.exit("run it as python -m tests.standin_gpu -m benchmarks.launches")
    with device.sampling(0):
        timings = interleaved(contenders(torch.randn(64, 128, device="cuda")), rounds=41)
    print("| On the host | Microseconds |", "|---|--:|", sep="\n")
    for name, timing in timings.items():
        print(f"| {name} | {1e6 * timing.median:.1f} |")


if __name__ == "__main__":
    main()
