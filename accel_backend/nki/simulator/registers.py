"""Registers: integers that are known only when the kernel runs."""

from typing import Any, NoReturn

from accel_backend.nki.simulator.errors import refusal


class Register:
    def __init__(self, value: int | None = None, read_only: bool = False) -> None:
        self.value = value  # None if unwritten, or if it depends on data that is not simulated
        self.read_only = read_only

    def _refuse(self, *_: Any) -> NoReturn:
        raise refusal(
            "a register has no value at compile time, so Python cannot compute with it; "
            "pass it to nl.ds or as scalar_offset"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _refuse
    __floordiv__ = __truediv__ = __mod__ = __lshift__ = __rshift__ = __and__ = __or__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _refuse
    __bool__ = __index__ = __int__ = __float__ = _refuse
