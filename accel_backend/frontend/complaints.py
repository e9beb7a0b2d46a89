"""Tells the user why a graph runs in eager: an error under `strict`, and otherwise a warning."""

import logging
import traceback
import warnings

from accel_backend.errors import BuildError, UnsupportedError
from accel_backend.options import Options
from accel_backend.planning.plan import Check, Launch, Plan

log = logging.getLogger(__name__)

_warned: set[str] = set()


def internal_error(error: Exception) -> BuildError:
    """A bug of accel's should not stop a program that eager can run."""
    details = "".join(traceback.format_exception(error))
    return BuildError(f"an internal error ({type(error).__name__})\n{details}")


def failed_build(
    error: BuildError, options: Options, plan: Plan | None, launch: Launch | None = None
) -> None:
    message = str(error)
    if plan and plan.launches:
        named = (each for each in plan.launches if each.name == error.kernel)
        launch = launch or next(named, plan.launches[0])
        message = f"{launch.described} could not be built: {message.rstrip()}"
        if options.verify:
            from accel_backend.tools.verify import reproducer_of_build

            message += f"\nTo reproduce this, run {reproducer_of_build(plan, launch)}"
    _complain(message, str(error).partition("\n")[0], error, options)


def failed_check(error: Exception, options: Options, plan: Plan, check: Check) -> None:
    maker = plan.graph[str(check.variable.holds)]
    what = "an input is" if maker.kind == "input" else f"{maker.described} gave"
    _complain(f"{what} {error}", what, error, options, "the rest of this call")


def overlapping_inputs(options: Options) -> None:
    message = "an input that it writes overlaps another, unlike when it was traced"
    _complain(message, message, None, options, "this call")


def _complain(
    message: str, cause: str, error: Exception | None, options: Options, what: str = "this graph"
) -> None:
    """It warns once for each cause, unless `verify` is on."""
    if options.strict:
        raise UnsupportedError(message) from error
    log.info("%s runs in eager: %s", what, message)
    if cause not in _warned or options.verify:
        warnings.warn(f"accel is running {what} in eager: {message}", stacklevel=2)
        _warned.add(cause)  # afterwards: where warnings are errors, each one is raised
