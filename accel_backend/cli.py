"""The `accel` command."""

import argparse
import os
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from accel_backend.errors import UnsupportedError
from accel_backend.options import TARGETS
from accel_backend.runtime import cache
from accel_backend.tools.doctor import examine
from accel_backend.tools.explanation import explain


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except BrokenPipeError:  # as in `accel explain model.pt2 | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, UnsupportedError, _BadFile) as error:
        print(f"accel: {error}", file=sys.stderr)
        return 1


class _BadFile(Exception):
    pass


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="accel", description="Tools for the accel backend.")
    commands = parser.add_subparsers(dest="command", required=True)

    command = commands.add_parser("doctor", help="say what each target finds, and try it")
    command.set_defaults(run=lambda _: 0 if examine() else 1)

    command = commands.add_parser("explain", help="report how an exported program would compile")
    command.add_argument("file", type=Path, help="from torch.export.save; loading it can run code")
    command.add_argument("--target", choices=TARGETS, default="auto")
    command.add_argument("--strict", action="store_true", help="fail as the option strict would")
    command.add_argument(
        "--save", type=Path, metavar="FOLDER", help="write kernels and report.html"
    )
    command.set_defaults(run=_explain)

    command = commands.add_parser("cache", help="show or clear the kernel cache")
    command.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    command.set_defaults(run=_cache)
    return parser


def _explain(arguments: argparse.Namespace) -> int:
    program = _load(arguments.file)
    if program.example_inputs is None:
        raise _BadFile(f"{arguments.file} was saved without its example inputs")
    (args, kwargs), module = program.example_inputs, program.module()
    options = {"target": arguments.target, "strict": arguments.strict}
    with torch.no_grad():
        report = explain(lambda: module(*args, **kwargs), options=options)
    print(report)
    if arguments.save:
        report.save(arguments.save)
        print(f"\nsaved in {arguments.save}")
    return 0


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            zipfile.ZipFile(file).close()
            file.seek(0)
            return torch.export.load(file)
        except Exception as error:  # torch raises many kinds
            raise _BadFile(f"cannot load {path} as a torch.export program: {error}") from error


def _cache(arguments: argparse.Namespace) -> int:
    entries = cache.entries()
    held = (
        f"{len(entries)} entries, {sum(each.st_size for each in entries.values()) / 2**20:.1f} MiB"
    )
    if arguments.action == "clear":
        cache.clear()
        print(f"{cache.folder()}: removed {held}")
    else:
        print(f"{cache.folder()}: {held} of at most {cache.MOST_BYTES >> 20} MiB")
    return 0
