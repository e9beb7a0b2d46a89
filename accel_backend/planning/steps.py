"""Writes down what the planner decided as the steps of a plan, free of FX nodes."""

from collections.abc import Iterator, Sequence
from itertools import count

from torch.fx import Node

from accel_backend.planning.graph import Operation, TensorType
from accel_backend.planning.liveness import Demand
from accel_backend.planning.plan import (
    LIBRARY,
    Assert,
    Assign,
    Call,
    Check,
    Cut,
    Expression,
    Launch,
    Source,
    Step,
    Variable,
)
from accel_backend.planning.translate import Translation
from accel_backend.planning.trials import Candidate, Trials
from accel_backend.runtime import Runtimes
from accel_backend.torch_compat import aten, is_library_operator, is_view
from accel_backend.torch_compat.control_flow import control_flow
from lowering.ir import Buffer, Origin, Tensor
from lowering.rules.draws import accel
from lowering.sizes import Size, as_python, product


class Steps:
    """Takes the eager nodes and the kernels in the order in which they run."""

    def __init__(self, translation: Translation, demand: Demand, runtimes: Runtimes) -> None:
        self.steps: list[Step] = []
        self.intermediate_bytes = 0
        self._translation = translation
        self._demand = demand
        self._runtimes = runtimes
        self._symbols = translation.symbols
        self._results = demand.results()
        self._numbers = map(str, count())
        self._variables: dict[Buffer, Variable] = {}
        self._made: dict[str, Variable] = {}  # by a launch
        eager = set(demand.eager)
        self._nodes = {
            tensor: node
            for node, tensor in translation.lowered.items()
            if isinstance(tensor, Tensor) and node not in eager and not is_view(node)
        } | {tensor: node for node, tensor in demand.roots.items()}

    def run_in_eager(self, node: Node) -> None:
        operation = operation_of(node)
        if node in self._demand.sizes:
            self.steps.append(Assign(operation.name, _expression(self._demand.sizes[node])))
        elif operation.kind != "input":
            self.steps.append(Call(operation.name, reason := self._reason(node)))
            for result, shape in self._demand.assumed.get(node, {}).items():
                self.steps.append(Assert(operation.name, result, tuple(map(_expression, shape))))
            if reason and isinstance(x := operation.type, TensorType) and node not in self._results:
                self.intermediate_bytes += (self._symbols.value(x.numel()) or 0) * x.dtype.itemsize

    def launch(self, candidate: Candidate, trials: Trials) -> None:
        """Groups that compute alike share their programs, whose buffers are the first group's."""
        model = trials.model_for(candidate)
        # A scatter has the buffer of its base, which comes later in the list.
        tensors = {m.buffer: own for m, own in zip(model.tensors, candidate.tensors, strict=True)}
        results = {m.buffer: own for m, own in zip(model.outputs, candidate.outputs, strict=True)}
        device = self._translation.device_of(candidate.outputs[0].origin)
        runtime, sizes = self._runtimes[device], self._symbols.sizes
        partial: dict[Buffer, Variable] = {}
        for program in model.programs:
            kernel = program.kernel
            inputs = tuple(
                partial.get(b) or self._input(tensors[b], is_written=b in kernel.outputs)
                for b in kernel.inputs
            )
            partial |= {b: self._output(b, results.get(b)) for b in kernel.outputs}
            outputs = tuple(partial[buffer] for buffer in kernel.outputs)
            self.intermediate_bytes += sizes.value(program.schedule.scratch_bytes(sizes))
            self.steps.append(
                Launch(
                    program.name,
                    runtime.target.name,
                    device,
                    program.source,
                    program.schedule.kind,
                    inputs,
                    tuple(map(str, kernel.symbols)),
                    outputs,
                    tuple(dict.fromkeys(sources(kernel.origins))),
                    program,
                    runtime,
                    tuple(
                        (place, kernel.inputs.index(buffer))
                        for place, buffer in enumerate(kernel.outputs)
                        if buffer in kernel.inputs
                    ),
                )
            )

    def _reason(self, node: Node) -> str:
        """Empty for what does no work, and so is not worth reporting."""
        reason = self._translation.refusals.get(node, "")
        if not reason or is_view(node) or not hasattr(node.target, "namespace"):
            return ""
        if node.target is aten.empty_strided.default or _is_key(node) or control_flow(node.target):
            return ""
        counts = (self._symbols.value(x.numel()) for x in operation_of(node).tensors)
        if node.target.namespace == "aten" and all(count == 0 for count in counts):
            return ""
        return LIBRARY if is_library_operator(node.target) else reason

    def _input(self, tensor: Tensor, is_written: bool) -> Variable:
        if (is_written and tensor.body is None) or tensor.buffer not in self._variables:
            holds = operation_of(self._translation.node_of[tensor.origin]).name
            if not (variable := self._made.get(holds)):  # else a launch wrote it, an epoch ago
                variable = _variable(next(self._numbers), tensor.buffer, holds)
                self.steps.append(
                    Check(variable, self._translation.device_of(tensor.origin), is_written)
                )
            self._variables[tensor.buffer] = variable
        return self._variables[tensor.buffer]

    def _output(self, buffer: Buffer, tensor: Tensor | None) -> Variable:
        node = self._nodes.get(tensor) if tensor else None
        size = self._symbols.sizes.value(product(buffer.shape)) * buffer.dtype.itemsize
        if not (base := tensor and tensor.overwrites):
            self.intermediate_bytes += size * (node not in self._results)
        elif base.body is not None and node in self._results:
            self.intermediate_bytes -= size  # it was counted when the base was written
        if node:
            name = operation_of(node).name
            variable = self._made[name] = _variable(name, buffer, name)
        else:
            variable = _variable(next(self._numbers), buffer)
        if tensor:
            self._variables[tensor.buffer] = variable
        return variable

    def cuts(self) -> dict[str, Cut]:
        return {
            operation_of(node).name: Cut(dim, _expression(length), is_front, is_padded)
            for node, (dim, length, is_front, is_padded) in self._translation.cuts.items()
        }


def operation_of(node: Node) -> Operation:
    return node.meta["operation"]


def _is_key(node: Node) -> bool:
    """Whether it only seeds what kernels draw."""
    users = node.users if node.target is aten.randint.low else ()
    return bool(users) and all(x.target is accel.random_bits.default for x in users)


def sources(origins: Sequence[Origin]) -> Iterator[Source]:
    return (source(origin) for origin in origins if not origin.is_view)


def source(origin: Origin) -> Source:
    return Source(origin.op, origin.location, origin.code)


def _variable(name: str, buffer: Buffer, holds: str | None = None) -> Variable:
    shape, strides = (tuple(map(_expression, each)) for each in (buffer.shape, buffer.strides))
    return Variable(name, buffer.dtype, shape, strides, holds)


def _expression(size: Size) -> Expression:
    return size if isinstance(size, int) else as_python(size)
