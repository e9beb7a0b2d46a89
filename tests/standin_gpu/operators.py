"""Replaces ATen's CUDA kernels with its CPU kernels, which work on the same memory."""

import warnings
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map

from tests.standin_gpu import device as standin

# These launch no kernel, so their real code runs.
HOST_ONLY = {
    *("empty", "empty_strided", "_efficientzerotensor", "set_", "resize_", "is_set_to"),
    *("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("record_stream", "is_pinned", "_pin_memory", "_local_scalar_dense", "_fused_sdp_choice"),
}
WAITS_FOR_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _softmax(operator, x, dim, half_to_float):
    return operator(x.float() if half_to_float else x, dim, False)


def _softmax_backward(operator, gradient, result, dim, dtype):
    return operator(gradient, result, dim, gradient.dtype).to(dtype)


def _efficient_attention(operator, q, k, v, bias, has_lse, dropout=0.0, causal=False, scale=None):
    """For inference: the results after the first are left as zeros."""
    if has_lse or dropout:
        raise NotImplementedError("the stand-in's attention has no logsumexp and no dropout")
    layouts = operator(*(x.to("meta") for x in (q, k, v)), None, False)
    result, *unused = (torch.zeros_like(x, device="cpu") for x in layouts)
    options = {"is_causal": causal, "scale": scale, "enable_gqa": True}
    result.copy_(F.scaled_dot_product_attention(q, k, v, bias, **options))
    return result, *unused


# Only their CUDA kernels convert between types, or exist at all.
ADAPTERS = {
    "aten::_scaled_dot_product_efficient_attention": _efficient_attention,
    "aten::_softmax": _softmax,
    "aten::_log_softmax": _softmax,
    "aten::_softmax_backward_data": _softmax_backward,
    "aten::_log_softmax_backward_data": _softmax_backward,
}


@cache  # which keeps the library, and so its kernels, alive
def install():
    torch.cuda.device_count = lambda: 2  # torch would ask NVML
    torch.backends.cudnn.enabled = False
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        for full_name in filter(_has_cuda_kernel, torch._C._dispatch_get_all_op_names()):
            name, _, overload = full_name.removeprefix("aten::").partition(".")
            if name not in HOST_ONLY:
                operator = getattr(getattr(torch.ops.aten, name), overload or "default")
                library.impl(operator, CpuKernel(operator, ADAPTERS.get(full_name)), "CUDA")
    return library


def _has_cuda_kernel(name):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return name == "aten::copy_" or (name.startswith("aten::") and has_kernel(name, "CUDA"))


class CpuKernel:
    """While a graph is captured, it only makes the results, and computes them at each replay."""

    def __init__(self, operator, adapter):
        self.schema = operator._schema
        self.waits_for_data = bool(WAITS_FOR_DATA.intersection(operator.tags))
        # A wrapped number arrives as a Python number, which needs another overload.
        takes_numbers = operator._overloadname in ("Tensor", "Tensor_mode", "default") and any(
            str(each.type) == "Tensor" and each.name in ("other", "exponent")
            for each in self.schema.arguments
        )
        self.operator = operator.overloadpacket if takes_numbers else operator
        self.compute = partial(adapter, operator) if adapter else self.operator

    def __call__(self, *args, **kwargs):
        leaves = tree_leaves((args, kwargs))
        device = next(
            getattr(x, "device", x) for x in leaves if _is_cuda(x) or isinstance(x, torch.device)
        )
        stream = torch.cuda.current_stream(device)
        self._check([x for x in leaves if isinstance(x, torch.Tensor)], stream)
        capturing = torch.cuda.is_current_stream_capturing()
        twins = tree_map(_on_meta if capturing else _on_host, (args, kwargs))
        with torch.autocast("cpu", enabled=False):
            results = (self.operator if capturing else self.compute)(*twins[0], **twins[1])

        written = {}
        for real, twin in zip(self._written(args, kwargs), self._written(*twins)):
            written[id(twin)] = real
            if real is not None and real.shape != twin.shape:
                real.resize_(twin.shape)
                if not capturing:
                    _on_host(real).copy_(twin)
        made = []

        def on_device(x):
            if not isinstance(x, torch.Tensor) or id(x) in written:
                return written.get(id(x), x)
            result = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
            made.append(_on_host(result))
            if not capturing:
                _fill(made[-1], x)
            return result

        results = tree_map(on_device, results)
        if capturing:
            standin.enqueue(
                stream, partial(self._replay, made, *tree_map(_on_host, (args, kwargs)))
            )
        return results

    def _check(self, tensors, stream):
        """Waits, or objects to a CPU tensor, where the CUDA kernel would."""
        name, on_host = self.schema.name, [x for x in tensors if not x.is_cuda]
        has_mask = any(x.dtype == torch.bool for x in tensors[1:])
        copies_with_host = name == "aten::copy_" and on_host
        if copies_with_host or (self.waits_for_data and (name != "aten::index" or has_mask)):
            stream.synchronize()
        elif "index" not in name and any(x.ndim for x in on_host):
            raise RuntimeError(f"Expected all tensors to be on the same device ({name})")

    def _written(self, args, kwargs):
        return tree_leaves(
            [
                args[number] if number < len(args) else kwargs.get(each.name)
                for number, each in enumerate(self.schema.arguments)
                if each.alias_info and each.alias_info.is_write
            ]
        )

    @torch.no_grad()
    def _replay(self, made, args, kwargs):
        for result, value in zip(made, tree_leaves(self.compute(*args, **kwargs))):
            _fill(result, value)


def _is_cuda(x):
    return isinstance(x, torch.Tensor) and x.is_cuda


def _on_host(x):
    """A CPU tensor on the same memory, which it does not keep alive."""
    if not _is_cuda(x):
        return torch.device("cpu") if isinstance(x, torch.device) else x
    if x.numel() == 0:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu")
    address, size = x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)
    return torch.empty(0, dtype=x.dtype, device="cpu").set_(
        storage, x.storage_offset(), x.shape, x.stride()
    )


def _on_meta(x):
    if not _is_cuda(x):
        return torch.device("meta") if isinstance(x, torch.device) else x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _fill(result, value):
    """A copy that allows a result whose elements share memory."""
    distinct = tuple(slice(None if stride else 1) for stride in result.stride())
    result[distinct].copy_(value[distinct])
