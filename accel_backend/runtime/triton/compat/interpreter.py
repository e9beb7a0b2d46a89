"""Triton's interpreter, corrected.

`Interpreter` needs only the imports below, so that a saved kernel can carry a copy of it.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter


class Interpreter:
    """Runs a kernel on CPU tensors, as `Interpreter(kernel)[grid](*args)`.

    It is Triton's interpreter, corrected where that differs from a GPU: bfloat16 is rounded and
    multiplied properly, libdevice exists, and a masked lane holds no convenient zero. Every load
    and store is checked against the bounds of the arguments.
    """

    lock: ClassVar = threading.RLock()  # interpreting patches Triton's modules
    # Each is called with "load", "store" or "update", the program, the argument and its offsets.
    observers: ClassVar[list[Callable[[str, int, int, np.ndarray], None]]] = []

    def __init__(self, kernel: Any, while_parsing: Any = contextlib.nullcontext) -> None:
        self.kernel = kernel
        self.while_parsing = while_parsing
        self.spans: list[tuple[int, int, int]] = []
        self.program = 0

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        return lambda *args, **options: self.run(range(grid[0]), args)

    def run(self, programs: Sequence[int], args: Sequence[Any]) -> None:
        builder = interpreter.interpreter_builder
        # Before the patches: this imports modules that would keep the patched functions for good.
        handles = [interpreter._implicit_cvt(arg) for arg in args]
        with self.lock, np.errstate(all="ignore"), self._patched():
            self.spans = [self._span(arg) for arg in args if isinstance(arg, torch.Tensor)]
            builder.set_grid_dim(max(programs) + 1, 1, 1)
            for self.program in programs:
                builder.set_grid_idx(self.program, 0, 0)
                self._call(self.kernel, *handles)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """A function of libdevice."""
        function = getattr(torch, {"nearbyint": "round"}.get(name, name))

        def apply(*operands: Any) -> Any:
            x, *others = tl.broadcast(*operands) if operands[1:] else operands
            result = function(*(torch.tensor(each.handle.data) for each in (x, *others))).numpy()
            return tl.tensor(interpreter.TensorHandle(result, x.dtype), x.type)

        return apply

    @contextlib.contextmanager
    def _patched(self) -> Iterator[None]:
        builder = interpreter.interpreter_builder
        options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
        with contextlib.ExitStack() as stack:
            for function in (self.kernel.fn, tl.standard.max.fn):  # they see tl and tl.core
                stack.callback(interpreter._patch_lang(function).restore)
            for owner, name, replacement in (
                (triton.JITFunction, "__call__", lambda *args, **kw: self._call(*args, **kw)),
                (tl, "sort", self._sort),
                (tl, "bitonic_merge", self._merge),
                (tl.tensor, "__index__", lambda scalar: scalar.handle.data.item()),
                (interpreter.ReduceOps, "generic_reduce", Interpreter._reduce),
                (interpreter.ReduceOps, "sum", Interpreter._sum),
                (interpreter.ScanOps, "generic_scan", Interpreter._scan),
                (builder, "options", options),
                (builder, "binary_op", self._binary),
                (builder, "cast_impl", self._cast),
                (builder, "create_dot", self._dot),
                (builder, "create_assert", self._assert),
                (builder, "create_masked_load", self._load),
                (builder, "create_masked_store", self._store),
                (builder, "create_atomic_rmw", self._update),
            ):
                stack.enter_context(mock.patch.object(owner, name, replacement))
            namespace = self.kernel.fn.__globals__
            stack.callback(namespace.update, libdevice=namespace.get("libdevice"))
            namespace["libdevice"] = self
            yield

    def _call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if not (rewritten := interpreter.InterpretedFunction.rewritten_fn.get(function.fn)):
            with self.while_parsing():
                rewritten = interpreter.InterpretedFunction(function.fn).rewrite()
        return rewritten(*args, **kwargs)

    @staticmethod
    def _reduce(reduction: Any, blocks: Sequence[Any]) -> list[Any]:
        """By halves, where Triton calls the combiner once for each element."""
        (block,), axis = reduction.unravel(blocks, reduction.axis)
        while block.handle.data.shape[axis] > 1:
            halves = np.split(block.handle.data, 2, axis)
            block = reduction.combine_fn(*(reduction.to_tensor(x, block.dtype) for x in halves))
        data = block.handle.data if reduction.keep_dims else block.handle.data.squeeze(axis)
        return [reduction.to_tensor(data, block.dtype)]

    @staticmethod
    def _scan(scan: Any, blocks: Sequence[Any]) -> list[Any]:
        """By doubling, for the same reason."""
        (block,), gap = blocks, 1
        data = np.moveaxis(block.handle.data, scan.axis, 0)
        while gap < len(data):
            pair = (scan.to_tensor(x, block.dtype) for x in (np.roll(data, gap, 0), data))
            data = np.concatenate([data[:gap], scan.combine_fn(*pair).handle.data[gap:]])
            gap *= 2
        return [scan.to_tensor(np.moveaxis(data, 0, scan.axis).copy(), block.dtype)]

    @staticmethod
    def _sum(reduction: Any, block: Any) -> Any:
        """In the block's own type, so that integers wrap."""
        data = block.handle.data
        total = data.sum(reduction.axis, data.dtype, keepdims=reduction.keep_dims)
        return reduction.to_tensor(total, block.dtype)

    @staticmethod
    def _sort(block: Any) -> Any:
        """Of integers, for which NumPy gives what Triton's network does, far sooner."""
        assert block.dtype.is_int()
        data = np.sort(block.handle.data)
        return tl.tensor(interpreter.TensorHandle(data, block.dtype), block.type)

    @staticmethod
    def _merge(block: Any, descending: bool) -> Any:
        """Triton's network, so that a row that is not bitonic still comes out unsorted."""
        data, gap = block.handle.data, block.handle.data.shape[-1]
        while gap := gap // 2:
            pairs = np.sort(data.reshape(-1, 2, gap), 1)
            data = (pairs[:, ::-1] if descending else pairs).reshape(data.shape)
        return tl.tensor(interpreter.TensorHandle(data, block.dtype), block.type)

    @staticmethod
    def _numbers(handle: Any) -> np.ndarray:
        if handle.dtype.scalar == tl.bfloat16:
            return (handle.data.astype(np.uint32) << 16).view(np.float32)
        return handle.data

    @staticmethod
    def _binary(first: Any, second: Any, op: Any) -> Any:
        """Triton labels the result of a comparison with the type of its operands."""
        data = op(first.data, second.data)
        if data.dtype == bool:
            return interpreter.TensorHandle(data, tl.int1)
        return interpreter.TensorHandle(
            data.astype(first.data.dtype, copy=False), first.dtype.scalar
        )

    def _cast(self, source: Any, wanted: Any) -> Any:
        if wanted.scalar == tl.bfloat16:
            data = torch.tensor(self._numbers(source)).bfloat16().view(torch.uint16).numpy()
        else:
            data = self._numbers(source).astype(interpreter._get_np_dtype(wanted))
        return interpreter.TensorHandle(data, wanted.scalar)

    def _dot(self, left: Any, right: Any, total: Any, precision: Any, *_: Any) -> Any:
        first, second = (self._numbers(x).astype(total.data.dtype) for x in (left, right))
        if precision.name == "TF32" and left.dtype.scalar == tl.float32:
            first, second = ((x.view(np.int32) & -(1 << 13)).view(x.dtype) for x in (first, second))
        return interpreter.TensorHandle(first @ second + total.data, total.dtype.scalar)

    @staticmethod
    def _assert(condition: Any, message: str) -> None:
        if not condition:
            raise IndexError(message)

    def _load(self, pointers: Any, mask: Any, other: Any, *rest: Any) -> Any:
        self._check("load", pointers, mask)
        if other is None:
            dtype = pointers.get_element_ty()
            junk = np.full(pointers.data.shape, -1).astype(f"i{dtype.primitive_bitwidth // 8}")
            other = interpreter.TensorHandle(junk.view(interpreter._get_np_dtype(dtype)), dtype)
        builder = interpreter.interpreter_builder
        return type(builder).create_masked_load(builder, pointers, mask, other, *rest)

    def _store(self, pointers: Any, value: Any, mask: Any, *rest: Any) -> None:
        self._check("store", pointers, mask)
        builder = interpreter.interpreter_builder
        type(builder).create_masked_store(builder, pointers, value, mask, *rest)

    def _update(self, op: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        self._check("update", pointers, mask)
        builder = interpreter.interpreter_builder
        return type(builder).create_atomic_rmw(builder, op, pointers, value, mask, *rest)

    def _check(self, kind: str, pointers: Any, mask: Any) -> None:
        addresses = pointers.data[mask.data.astype(bool)]
        if addresses.size == 0:
            return
        lowest, highest = int(addresses.min()), int(addresses.max())
        for number, (first, last, itemsize) in enumerate(self.spans):
            if first <= lowest and highest <= last:
                for observe in self.observers:
                    observe(kind, self.program, number, (addresses - first) // itemsize)
                return
        raise AssertionError(f"a {kind} of {self.kernel.fn.__name__} is out of bounds")

    @staticmethod
    def _span(tensor: torch.Tensor) -> tuple[int, int, int]:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        return tensor.data_ptr(), tensor.data_ptr() + last * tensor.itemsize, tensor.itemsize
