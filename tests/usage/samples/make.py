"""Writes the sample of the current format. Run it with `ATEN_CPU_CAPABILITY=avx2`.

Run it only for a new format, and keep the samples of the older ones.
"""

from pathlib import Path

import torch

from accel_backend.storage.saved import FORMAT

# Compiled under a name of its own, so that the file holds no path.
SOURCE = "def best(x, mask): return x.masked_fill(mask, -1.0).amax(-1).lgamma()"

if __name__ == "__main__":
    exec(compile(SOURCE, "sample.py", "exec"), names := {"__name__": "__main__"})
    x, mask = torch.rand(6, 32), torch.rand(32) > 0.5
    torch._dynamo.mark_dynamic(x, 0, min=2, max=16)
    function = torch.compile(names["best"], backend="accel", fullgraph=True)
    path = Path(__file__).with_name(f"format{FORMAT}.bin")
    function.aot_compile(((x, mask), {})).save_compiled_function(str(path))
