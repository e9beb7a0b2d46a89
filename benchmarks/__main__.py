"""Check, and then time, accel beside eager, Inductor, other runtimes and the machine's roofline."""

import argparse
import gc
import importlib.util
import json
import os
import platform
import re
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks import end_to_end, inference, kernels, peers, roofline, startup, tables
from benchmarks.contest import Entry, Record, Settings

PARTS = {
    "workloads": kernels.workloads,
    "serving": kernels.serving,
    "sweep": kernels.sweep,
    "scaling": kernels.scaling,
    "overhead": startup.overhead,
    "startup": startup.startup,
    "models": end_to_end.models,
    "encoding": inference.encoding,
    "decoding": inference.decoding,
    "generation": end_to_end.generation,
    "training": end_to_end.training,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    try:
        entries = choose(args.names)
    except KeyError as error:
        parser.error(f"unknown name {error}; the parts are {', '.join(PARTS)}; see --list")
    if args.list:
        print(*(f"{part}/{entry.name}" for part, entry in entries), sep="\n")
        return 0
    if not 0 < args.scale <= 1 or args.rounds < 1:
        parser.error("--scale is above 0 and at most 1, and --rounds is at least 1")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    needs_models = {"models", "encoding", "decoding", "generation", "training"}
    if needs_models & dict(entries).keys() and not _has("transformers", "models are left out"):
        entries = [(part, entry) for part, entry in entries if part not in needs_models]
    args.out.mkdir(parents=True, exist_ok=True)
    others = peers.installed() if args.device == "cpu" else ()
    others = tuple(name for name in others if name not in args.without)
    settings = Settings(args.device, args.scale, args.rounds, not args.no_inductor, others)
    with tempfile.TemporaryDirectory() as caches:  # empty, so that first calls really compile
        os.environ |= startup.caches_in(caches)
        results = run(entries, settings, args.out / "results.json")
    report = tables.markdown(results)
    (args.out / "results.md").write_text(report, encoding="utf-8")
    if _has("matplotlib", "nothing is plotted"):
        importlib.import_module("benchmarks.plots").save(results, args.out)
    print(f"{report}\nThe results are in {args.out}")
    return any("error" in record for part in results["parts"].values() for record in part.values())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = "parts, entries or series to run, as in: models, sampling, sweep/dtype (default: all)"
    parser.add_argument("names", nargs="*", help=names)
    parser.add_argument("--list", action="store_true", help="print the chosen entries and stop")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--out", type=Path, default=Path("results"), metavar="FOLDER")
    parser.add_argument("--rounds", type=int, default=Settings.rounds)
    parser.add_argument("--scale", type=float, default=1.0, help="below 1: a trial on small inputs")
    parser.add_argument("--no-inductor", action="store_true", help="spare its compile time")
    parser.add_argument(
        "--without", action="append", default=[], choices=peers.NEEDS, help="leave this peer out"
    )
    return parser


def choose(names: Sequence[str]) -> list[tuple[str, Entry]]:
    """A name picks each entry whose `part/name` has it, whole, between slashes."""
    paths = {f"/{part}/{e.name}/": (part, e) for part, entries in PARTS.items() for e in entries()}
    for name in names:
        if not any(f"/{name}/" in path for path in paths):
            raise KeyError(name)
    return [e for path, e in paths.items() if not names or any(f"/{n}/" in path for n in names)]


def run(entries: Sequence[tuple[str, Entry]], settings: Settings, path: Path) -> dict[str, Any]:
    results: dict[str, Any] = {"setup": setup(settings), "parts": {}}
    # What a compiler does once in a process belongs to the part `startup`, not to the first entry.
    for call in settings.calls(lambda x: x.exp().amax(0), [torch.ones(3, 3)]).values():
        call()
    for part, entry in _with_progress(entries):
        results["parts"].setdefault(part, {})[entry.name] = measure(entry, settings)
        path.write_text(json.dumps(results, indent=1))
    results["setup"] = setup(settings)  # with the best peak seen
    path.write_text(json.dumps(results, indent=1))
    return results


def _with_progress(entries: Sequence[tuple[str, Entry]]) -> Iterator[tuple[str, Entry]]:
    if importlib.util.find_spec("tqdm"):
        from tqdm import tqdm

        for part, entry in (bar := tqdm(entries, unit="entry")):
            bar.set_description(f"{part}/{entry.name}")
            yield part, entry
    else:
        for number, (part, entry) in enumerate(entries, 1):
            print(f"{number}/{len(entries)} {part}/{entry.name}", file=sys.stderr)
            yield part, entry


def _has(package: str, otherwise: str) -> bool:
    if not (found := importlib.util.find_spec(package) is not None):
        print(f"{package} is not installed, so {otherwise}", file=sys.stderr)
    return found


def measure(entry: Entry, settings: Settings) -> Record:
    torch.compiler.reset()
    gc.collect()
    torch.manual_seed(0)
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("error", "accel is running this graph in eager")
            return entry.measure(settings)
    except Exception as error:  # one failure should not cost the rest of the run
        traceback.print_exc(limit=-3)
        return {"error": f"{type(error).__name__}: {error}".partition("\n")[0]}


def setup(settings: Settings) -> dict[str, Any]:
    if settings.device == "cuda":
        device: dict[str, Any] = {"device": torch.cuda.get_device_name()}
    else:
        device = {"device": _processor(), "threads": torch.get_num_threads()}
    peak = round(roofline.peak_flops(settings.device) / 1e9)
    versions = {name: _version(name) for name in ("torch", *settings.peers)}
    return device | {"peak GFLOP/s": peak, **versions, "scale": settings.scale}


def _version(module: str) -> str:
    found = (
        each for name in (module, f"{module}-cpu") for each in metadata.distributions(name=name)
    )
    return next((each.version for each in found), "unknown")


def _processor() -> str:
    facts = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", facts.read_text()) if facts.exists() else []
    return f"{(names or [platform.machine()])[0]} ({torch.backends.cpu.get_cpu_capability()})"


if __name__ == "__main__":
    raise SystemExit(main())
