"""Compiles a function of tensors without Dynamo, which costs most of a small test."""

import contextlib
from dataclasses import dataclass

import sympy
import torch
from functorch.compile import aot_function
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx

from accel_backend.frontend.decompositions import decompositions
from accel_backend.frontend.supply import load_kernels
from accel_backend.options import Options
from accel_backend.planning.fx import from_fx
from accel_backend.planning.plan import Plan
from accel_backend.planning.planner import captured, make_plan
from accel_backend.runtime import Runtimes
from accel_backend.runtime.host import Host
from accel_backend.torch_compat import expression
from tests.harness import running_on


def capture(fn, tensors, dynamic=False, functional=False):
    """The ATen graph of a function that returns a list of tensors.

    Writes in place stay in it unless it is `functional`, which takes AOTAutograd.
    """
    if functional:
        graphs = []

        def keep(module, _):
            graphs.append(module)
            raise _Captured

        with torch.no_grad(), contextlib.suppress(_Captured):
            aot_function(fn, keep, decompositions=decompositions())(*tensors)
        return graphs[0]
    with enable_python_dispatcher():
        mode = "symbolic" if dynamic else "fake"
        return make_fx(lambda *args: fn(*args), decompositions(), mode)(*tensors)


class _Captured(Exception):
    pass


def fits(module, tensors):
    """Whether a graph that was captured with dynamic sizes also holds for these tensors."""
    examples = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    graph = from_fx(module)
    known = dict(zip(graph.size_arguments, map(sympy.Integer, graph.size_reader()(tensors))))
    for example, x in zip(examples, tensors):  # Dynamo guards on strides, and make_fx does not
        traced = [expression(n).xreplace(known) for n in (*example.shape, *example.stride())]
        if traced != [*x.shape, *x.stride()]:
            return False
    return module.shape_env.evaluate_guards_for_args(examples, tensors, ignore_static=False)


@dataclass
class Planned:
    module: torch.fx.GraphModule
    plan: Plan

    def __call__(self, *tensors):
        """The results, or None if these sizes break a guard. The bands are not minded."""
        plan, sizes = self.plan, self.plan.graph.size_reader()(tensors)
        if not plan.domain.admits(sizes):
            return None
        host = Host(plan, load_kernels(plan), trusts_inputs=True).function()
        return list(host(list(tensors), *plan.domain.bind(sizes).values()))

    @property
    def fallbacks(self):
        return {str(each.target): reason for each, reason in self.plan.eager_operators()}

    def __str__(self):
        sources = (launch.source for launch in self.plan.launches)
        return "\n".join([self.module.code, *sources, f"in eager: {self.fallbacks}"])


def planned(module, tensors, target):
    graph = captured(module)
    with running_on(target) as options:
        plan = make_plan(graph, graph.size_reader()(tensors), Runtimes(Options.parse(options)))
    return Planned(module, plan)
