"""The loop IR: a kernel and its schedule as loops, which is what targets print."""

from lowering.loops.builder import build_loops
from lowering.loops.nodes import (
    Address,
    Advance,
    Compute,
    Count,
    Fetch,
    Finish,
    Loop,
    LoopKernel,
    Mask,
    Move,
    Multiply,
    Note,
    Pick,
    Put,
    Recall,
    Resume,
    RunLoop,
    Section,
    Seed,
    Slots,
    Span,
    Spread,
    Start,
    State,
    Statement,
    Survey,
    Suspend,
    Update,
    Var,
    When,
    Window,
    Write,
    statements,
)
from lowering.loops.visitor import Visitor

__all__ = [
    "Address", "Advance", "Compute", "Count", "Fetch", "Finish", "Loop", "LoopKernel", "Mask",
    "Move", "Multiply", "Note", "Pick", "Put", "Recall", "Resume", "RunLoop", "Section", "Seed",
    "Slots", "Span", "Spread", "Start", "State", "Statement", "Survey", "Suspend", "Update", "Var",
    "Visitor", "When", "Window", "Write", "build_loops", "statements",
]  # fmt: skip
