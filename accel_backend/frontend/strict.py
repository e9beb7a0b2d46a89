"""The option `strict`: the operators that must not be left to eager."""

from accel_backend.errors import UnsupportedError
from accel_backend.planning.plan import EMPTY, LIBRARY, Plan

_PROMISED = {
    f"aten.{name}"
    for name in (
        *("topk", "max", "min", "amax", "amin", "argmax", "argmin", "where", "masked_fill"),
        *("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"),
    )
}


def check_strict(plan: Plan) -> None:
    for operation, reason in plan.eager_operators():
        if operation.op in _PROMISED and reason not in (LIBRARY, EMPTY):
            raise UnsupportedError(f"{operation.described} would run in eager: {reason}")
