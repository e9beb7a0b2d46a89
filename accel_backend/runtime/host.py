"""Turns a plan into one straight-line Python function, which frees tensors as it goes."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch

from accel_backend.errors import BuildError
from accel_backend.planning.graph import Operation, Ref
from accel_backend.planning.plan import Assert, Assign, Call, Check, Expression, Launch, Plan
from accel_backend.runtime import Launcher
from accel_backend.runtime.checks import NotAsTraced, as_traced, assert_shape
from accel_backend.runtime.eager import eager_function, ordered_topk
from accel_backend.runtime.routine import Routine, made_by
from accel_backend.runtime.runs import NativeLauncher, Run, with_runs
from accel_backend.torch_compat import aten

# Takes the list of arguments, which it empties, and then the values of the domain's names.
Function = Callable[..., Sequence[Any]]
# Is given each launch or call with its function, and returns what to run instead. Launches then
# run one by one.
Wrapper = Callable[[Launch | Call, Callable[..., Any]], Callable[..., Any]]
# Is told of a step that cannot be done as planned, and may raise.
Listener = Callable[[Launch | Check, Exception], None]


def _raise(step: Launch | Check, error: Exception) -> None:
    raise error


class Host:
    """If a kernel is rejected or cannot take its input, the rest of that call runs in eager.

    It goes on from the step that failed, so no effect is repeated or lost. For that, what a
    launch's reference needs is kept as long as what the launch needs.
    """

    def __init__(
        self,
        plan: Plan,
        launchers: Mapping[Launch, Launcher],
        trusts_inputs: bool,
        on_failure: Listener = _raise,
        routine: Routine | None = None,
    ) -> None:
        self._plan = plan
        self._launchers = launchers
        self._trusts_inputs = trusts_inputs  # Dynamo guards those of a forward graph
        self._on_failure = on_failure
        trusted = {each.name for each in plan.graph.inputs} if trusts_inputs else set()
        self._routine, runs = with_runs(routine or Routine.whole(plan), self._is_native, trusted)
        self._runs = {run.places.start: run for run in runs}
        self._rest_in_eager = lru_cache(maxsize=16)(self._rest)

    def function(self, wrapper: Wrapper | None = None) -> Function:
        code = _Code(resume=self._resume, Failure=(BuildError, NotAsTraced), as_traced=as_traced)
        routine, body, place = self._routine, [], 0
        while place < len(routine.steps):
            if not wrapper and (run := self._runs.get(place)):
                body += self._together(run, code)
                place = run.places.stop
            else:
                body += [*self._alone(place, code, wrapper), *_freeing(routine.last_uses[place])]
                place += 1
        if routine.results:
            body.append(f"return {_tuple(_variables(routine.results))}")
        used = {name for names in routine.last_uses for name in names}
        inputs = (_variable(name) if name in used else "_" for name in routine.inputs)
        return code.function(
            ["arguments", *(() if routine.results else self._plan.domain.names)],
            [
                f"{_tuple(inputs)} = arguments",
                "_ = arguments.clear()",
                "try:",
                *(f"    {line}" for line in body),
                "except Failure as error:",
                "    failure = error.with_traceback(None)",
                "return resume(step, failure, locals())",
            ],
        )

    def _is_native(self, launch: Launch) -> bool:
        return isinstance(self._launchers[launch], NativeLauncher)

    def _alone(self, place: int, code: "_Code", wrapper: Wrapper | None) -> list[str]:
        step = self._routine.steps[place]
        if isinstance(step, Launch):
            launcher = self._launchers[step]
            callee = code.constant(wrapper(step, launcher) if wrapper else launcher)
            given = [*_variables(each.name for each in step.inputs), *step.symbols]
            results = _variables(each.name for each in step.outputs)
            return [f"step = {place}", f"{_tuple(results)} = {callee}({', '.join(given)})"]
        if isinstance(step, Check) and not self._is_trusted(step):
            return [f"step = {place}", _check(step, code)]
        return [self._line(step, code, wrapper)]

    def _together(self, run: Run, code: "_Code") -> list[str]:
        """One call, and then those of the run's views that something else needs."""
        first, routine = self._launchers[run.launches[0]], self._routine
        assert isinstance(first, NativeLauncher)
        callee = code.constant(first.joined(run, self._launchers))
        given = ", ".join([*_variables(run.inputs), *self._plan.domain.names])
        lines = [f"{_tuple(_variables(each.name for each in run.results))} = {callee}({given})"]
        unmade = set()
        for step in map(routine.steps.__getitem__, run.places):
            unmade |= set(made_by(step)) - run.wanted
            if isinstance(step, Launch):
                pairs = ((new.name, old.name) for new, old in step.written)
                lines += [" = ".join(_variables(pair)) for pair in pairs if pair[0] in run.wanted]
            elif run.wanted.intersection(made_by(step)):
                lines.append(self._line(step, code, None))
        ended = (name for place in run.places for name in routine.last_uses[place])
        return lines + _freeing([name for name in ended if name not in unmade])

    def _is_trusted(self, check: Check) -> bool:
        return self._trusts_inputs and self._plan.graph[str(check.variable.holds)].kind == "input"

    def _line(
        self, step: Call | Assign | Assert | Check, code: "_Code", wrapper: Wrapper | None
    ) -> str:
        if isinstance(step, Assign):
            return f"{_variable(step.name)} = {step.size}"
        if isinstance(step, Check):
            return f"{_variable(step.variable.name)} = {_variable(str(step.variable.holds))}"
        operation = self._plan.graph[step.name]
        if isinstance(step, Assert):
            x = _variable(step.name) + ("" if step.result is None else f"[{step.result}]")
            given = f"{x}, {_tuple(step.shape)}, {code.constant(operation.described)}"
            return f"{code.constant(assert_shape)}({given})"
        if operation.kind == "output":
            return f"return {code.literal(operation.args[0])}"
        if operation.kind == "constant":
            return f"{_variable(step.name)} = {code.constant(operation.args[0])}"
        function = eager_function(operation.target)
        return _call(operation, wrapper(step, function) if wrapper else function, code)

    def _resume(self, place: int, error: Exception, live: dict[str, Any]) -> Sequence[Any]:
        step = self._routine.steps[place]
        assert isinstance(step, Launch | Check)
        self._on_failure(step, error)
        domain = self._plan.domain
        names = tuple(name for name in live if name.startswith(_PREFIX) or name in domain.names)
        sizes = tuple(live[name] for name in domain.names[: len(domain.planned_at)])
        return self._rest_in_eager(place, sizes, names)(*map(live.__getitem__, names))

    def _rest(self, start: int, sizes: Sequence[int], live: Sequence[str]) -> Function:
        routine, code, body = self._routine, _Code(), []
        for step, freed in zip(routine.steps[start:], routine.last_uses[start:], strict=True):
            if not isinstance(step, Launch):
                body.append(self._line(step, code, None))
            elif reference := routine.references.get(step):
                function = code.constant(defined_by(reference.source(sizes), _OrderedAten()))
                given = ", ".join(_variables(each.name for each in reference.inputs))
                results = _tuple(_variables(each.name for each in reference.outputs))
                body.append(f"{results} = {function}({given})")
            body += _freeing(freed)
        return code.function(live, body)


def defined_by(reference: str, operators: Any = aten) -> Callable[..., Sequence[torch.Tensor]]:
    names: dict[str, Any] = {"torch": torch, "aten": operators}
    exec(reference, names)
    return names["reference"]


class _OrderedAten:
    topk = SimpleNamespace(default=ordered_topk)

    def __getattr__(self, name: str) -> Any:
        return getattr(aten, name)


class _Code:
    """Python in the making. Objects go in by name, so no text of the user's becomes code."""

    def __init__(self, **names: Any) -> None:
        self._names: dict[str, Any] = names | {"__name__": __name__}
        self._by_identity: dict[int, str] = {}

    def constant(self, value: Any) -> str:
        name = self._by_identity.setdefault(id(value), f"c{len(self._by_identity)}")
        self._names[name] = value
        return name

    def literal(self, value: Any) -> str:
        if isinstance(value, Ref):
            return _variable(value.name)
        if isinstance(value, list):
            return f"[{', '.join(map(self.literal, value))}]"
        if isinstance(value, tuple):
            return _tuple(map(self.literal, value))
        if isinstance(value, dict):
            items = (f"{self.literal(key)}: {self.literal(each)}" for key, each in value.items())
            return f"{{{', '.join(items)}}}"
        if isinstance(value, slice):
            return f"slice{self.literal((value.start, value.stop, value.step))}"
        is_number = type(value) in (bool, int) or (type(value) is float and math.isfinite(value))
        return repr(value) if is_number or value is None else self.constant(value)

    def function(self, parameters: Iterable[str], body: Iterable[str]) -> Function:
        source = "\n    ".join([f"def host({', '.join(parameters)}):", *body])
        exec(compile(source, "<accel host function>", "exec"), self._names)
        return self._names.pop("host")


_PREFIX = "v_"


def _variable(name: str) -> str:
    return f"{_PREFIX}{name}"


def _variables(names: Iterable[str]) -> Iterator[str]:
    return map(_variable, names)


def _tuple(items: Iterable[Expression]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _freeing(names: Sequence[str]) -> list[str]:
    return [" = ".join([*_variables(names), "None"])] if names else []


def _call(operation: Operation, function: Callable[..., Any], code: _Code) -> str:
    given = [*map(code.literal, operation.args)]
    if operation.kwargs:  # whose names may be Python's keywords, as `from` is
        given.append(f"**{code.literal(operation.kwargs)}")
    return f"{_variable(operation.name)} = {code.constant(function)}({', '.join(given)})"


def _check(check: Check, code: _Code) -> str:
    x = check.variable
    predicted = (*map(code.constant, (x.dtype, check.device)), _tuple(x.shape), _tuple(x.strides))
    given = ", ".join((_variable(str(x.holds)), *predicted, str(not check.is_written)))
    return f"{_variable(x.name)} = as_traced({given})"
