"""A strict NKI simulator on NumPy: it refuses what the chip or its compiler would refuse.

`modules` assembles the `nki` package from `launch`, `language`, `wrappers` and `isa`. These check
their operands, then hand each instruction to the running `core`.
"""
