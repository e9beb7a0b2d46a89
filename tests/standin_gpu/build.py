"""Builds the library that stands in for libcuda and libcudart, and says how to preload it."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

HERE = Path(__file__).parent
LIBRARY = "libcuda.so.1"
CACHE = "accel-standin-gpu"
FLAGS = ["-std=c++17", "-O2", "-ftree-vectorize", "-march=native", "-fPIC", "-fno-strict-aliasing"]
FLAGS += ["-ffp-contract=off", "-frounding-math", "-fno-semantic-interposition"]


def obstacle():
    """Why the stand-in cannot run here, or None. It imports neither torch nor Triton."""
    if platform.system() != "Linux":
        return "the stand-in GPU needs Linux"
    for tool in ("g++", "nm"):
        if not shutil.which(tool):
            return f"the stand-in GPU needs {tool}"
    if not find_spec("triton"):
        return "the stand-in GPU needs Triton"
    if not all(path.exists() for path in (*_torch_libraries(), _cuda_headers())):
        return "the stand-in GPU needs torch's wheel for CUDA 13"
    return None


def environment():
    """For a process that is to find the stand-in in place of CUDA."""
    folder = _built()
    return os.environ | {"LD_PRELOAD": str(folder / LIBRARY), "TRITON_LIBCUDA_PATH": str(folder)}


def is_preloaded():
    return CACHE in os.environ.get("LD_PRELOAD", "")


def _package(name):
    return Path(find_spec(name).origin).parent


def _torch_libraries():
    names = ("torch_cuda", "c10_cuda", "torch_python")
    return [_package("torch") / "lib" / f"lib{name}.so" for name in names]


def _cuda_headers():
    return _package("torch").parent / "nvidia" / "cu13" / "include"


def _built():
    sources = sorted([*HERE.glob("*/*.cpp"), *HERE.glob("*/*.h")])
    identity = [*sources, Path(__file__), _package("torch") / "version.py"]
    digest = hashlib.sha256(platform.node().encode())  # the code is for this processor
    digest.update(b"".join(path.read_bytes() for path in identity))
    folder = user_cache_path(CACHE, ensure_exists=True) / digest.hexdigest()[:16]
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                _build([path for path in sources if path.suffix == ".cpp"], Path(scratch))
                Path(scratch, "lib").rename(folder)
    return folder


def _build(sources, folder):
    def run(*command):
        return subprocess.check_output(command, cwd=folder, text=True)

    # As one file, so that the standard headers are compiled once.
    (folder / "all.cpp").write_text("".join(f'#include "{path}"\n' for path in sources))
    headers = _cuda_headers(), _package("triton") / "backends" / "nvidia" / "include"
    run("g++", *FLAGS, *(f"-isystem{each}" for each in headers), "-c", "all.cpp")

    # The rest of what torch imports from cudart does nothing, and succeeds.
    imported = run("nm", "--dynamic", "--undefined-only", *_torch_libraries())
    missing = set(re.findall(r"\b(_*cuda[A-Z]\w+)@", imported))
    missing -= set(run("nm", "--defined-only", "all.o").split())
    stubs = (f'extern "C" int {name}() {{ return 0; }}\n' for name in sorted(missing))
    (folder / "stubs.cpp").write_text("".join(stubs))

    (folder / "lib").mkdir()
    linking = ["-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", "-Wl,-z,nodelete"]
    run("g++", *linking, "all.o", "stubs.cpp", "-o", f"lib/{LIBRARY}")
    (folder / "lib" / "libcuda.so").symlink_to(LIBRARY)
