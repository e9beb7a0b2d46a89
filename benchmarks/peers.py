"""What a user who minds speed might run instead of torch. Each takes part if it is installed."""

import importlib.util
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.timing import Call

# Prepares a call, which returns the job's results as arrays, or None if its job is an easier one.
Peer = Callable[[], Call]

FIRST_OPSET = 9
NEEDS = {
    "onnxruntime": ("onnxruntime", "onnx"),
    "openvino": ("openvino", "onnx"),
    "numpy": ("numpy",),
    "faiss": ("faiss",),
}


def installed() -> tuple[str, ...]:
    return tuple(name for name, needs in NEEDS.items() if all(map(importlib.util.find_spec, needs)))


def peers_for(
    name: str, fn: Callable[..., Any], inputs: Sequence[torch.Tensor]
) -> Mapping[str, Peer]:
    """Runtimes get the function as ONNX. Libraries have it written for them, where that is easy."""
    model = cache(partial(_Exported, fn, inputs))
    peers: dict[str, Peer] = {
        "onnxruntime": lambda: _onnx_runtime(model()),
        "openvino": lambda: _openvino(model()),
    }
    if name in _IN_NUMPY:
        peers["numpy"] = lambda: partial(_IN_NUMPY[name], *(x.numpy() for x in inputs))
    if name in _IN_FAISS:
        peers["faiss"] = lambda: _IN_FAISS[name](_faiss(), *(x.numpy() for x in inputs))
    return peers


class _Exported:
    """With static shapes, which OpenVINO needs to be fast."""

    def __init__(self, fn: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self.path = str(Path(self._folder.name, "model.onnx"))
        self.feed = {f"in{number}": x.numpy() for number, x in enumerate(inputs)}
        module = fn if isinstance(fn, torch.nn.Module) else _AsModule(fn).eval()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.register_custom_op_symbolic("aten::mT", _transposed, FIRST_OPSET)
            given = tuple(x.clone() for x in inputs)
            torch.onnx.export(module, given, self.path, input_names=[*self.feed], dynamo=False)


def _transposed(graph: Any, x: Any) -> Any:
    *batch, rows, columns = range(x.type().dim())
    return graph.op("Transpose", x, perm_i=[*batch, columns, rows])


class _AsModule(torch.nn.Module):
    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__()
        self.fn = fn

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.fn(*inputs)


def _onnx_runtime(model: _Exported) -> Call:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.path, settings)
    return partial(session.run, None, {x.name: model.feed[x.name] for x in session.get_inputs()})


def _openvino(model: _Exported) -> Call:
    sys.modules.setdefault("openvino_telemetry", None)  # or the import would be reported to Intel
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = openvino.Core().compile_model(model.path, "CPU", settings)
    request = compiled.create_infer_request()
    feed = {name: model.feed[name] for x in compiled.inputs for name in x.names & model.feed.keys()}
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()


def _topk(x: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    best = np.argpartition(x, -k)[..., -k:]
    values = np.take_along_axis(x, best, -1)
    order = np.argsort(-values)
    return np.take_along_axis(values, order, -1), np.take_along_axis(best, order, -1)


def _softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _sampling(logits: np.ndarray, temperature: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    top, tokens = _topk(logits / temperature[:, None], 50)
    return _softmax(top), tokens


def _top_p(logits: np.ndarray) -> list[np.ndarray]:
    """By a threshold, for which the values alone are sorted."""
    ordered = np.sort(logits)
    dropped = (_softmax(ordered).cumsum(-1) <= 1 - 0.9).sum(-1, keepdims=True)
    return [np.where(logits < np.take_along_axis(ordered, dropped, -1), -np.inf, logits)]


def _sort(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """It is spared stability, which would rule out its vectorised sort."""
    order = np.argsort(-x)
    return np.take_along_axis(x, order, -1), order


_IN_NUMPY: dict[str, Callable[..., Sequence[np.ndarray]]] = {
    "topk_rows": partial(_topk, k=32),
    "topk_large_k": partial(_topk, k=1024),
    "sampling": _sampling,
    "top_p": _top_p,
    "sort_rows": _sort,
    "amax_all": lambda x: [x.max()],
    "amax_dims": lambda x: [x.max((0, 2), keepdims=True)],
    "matmul": lambda lhs_t, rhs: [lhs_t.T @ rhs],
}


def _faiss() -> Any:
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    return faiss


def _unfiltered_search(faiss: Any, queries: np.ndarray, corpus: np.ndarray, _: np.ndarray) -> Call:
    """It is spared the filter, which would slow it."""

    def search() -> None:
        faiss.knn(queries, corpus, 10, metric=faiss.METRIC_INNER_PRODUCT)

    return search


def _knn_graph(faiss: Any, clouds: np.ndarray) -> Call:
    return lambda: [np.stack([faiss.knn(cloud, cloud, 20)[0] for cloud in clouds])]


def _unscaled_search(faiss: Any, queries: np.ndarray, corpus: np.ndarray, _: np.ndarray) -> Call:
    """Its codes have no step of their own, so it is spared those."""
    kind = faiss.ScalarQuantizer.QT_8bit_direct_signed
    index = faiss.IndexScalarQuantizer(corpus.shape[1], kind, faiss.METRIC_INNER_PRODUCT)
    index.add(corpus.astype(np.float32))
    widened = queries.astype(np.float32)

    def search() -> None:
        index.search(widened, 10)

    return search


def _hamming_search(faiss: Any, queries: np.ndarray, codes: np.ndarray) -> Call:
    index = faiss.IndexBinaryFlat(8 * codes.shape[1])
    index.add(codes)
    return partial(index.search, queries, 100)


_IN_FAISS: dict[str, Callable[..., Call]] = {
    "filtered_search": _unfiltered_search,
    "knn_graph": _knn_graph,
    "int8_search": _unscaled_search,
    "hamming_search": _hamming_search,
}
