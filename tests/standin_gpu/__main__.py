"""Runs Python as if a GPU were present: python -m tests.standin_gpu (SCRIPT | -m MODULE) [ARGS]"""

import os
import runpy
import sys

from tests.standin_gpu import build


def main(arguments):
    if arguments in ([], ["-m"]):
        sys.exit(__doc__)
    if not build.is_preloaded():
        if reason := build.obstacle():
            sys.exit(reason)
        command = [sys.executable, "-m", __package__, *arguments]
        os.execve(sys.executable, command, build.environment())

    from tests.standin_gpu import operators

    operators.install()
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, os.path.dirname(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")


main(sys.argv[1:])
