"""accel's part of the file that `save_compiled_function` writes. docs/deployment.md has the format.

Saved files name this module, `SavedFunction` and its method for loading, so those names must stay.
"""

import io
import pickle
import platform
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch

from accel_backend.errors import BuildError
from accel_backend.frontend.compiled import CompiledGraph
from accel_backend.planning.fx import TracedRange
from accel_backend.runtime import Runtimes
from accel_backend.storage import codec
from accel_backend.storage.codec import Unreadable, Unstorable
from accel_backend.storage.coverage import plan_ahead
from accel_backend.storage.packages import Package
from accel_backend.torch_compat.caches import (
    SerializableCallable,
    autograd_state,
    check_global_guard,
    from_autograd_state,
    take_global_guard,
    wrapper_digest,
)
from accel_backend.torch_compat.overlaps import Watched, unless_overlapping

FORMAT = 1
_TITLE = b"accel saved function, format "

Graphs = Mapping[CompiledGraph, Sequence[Sequence[TracedRange]]]  # for each of a graph's family


class SavedFunction(SerializableCallable):
    """What `aot_compile` gets from the backend."""

    def __init__(
        self,
        function: Callable[..., Any],
        settings: str | None,
        watched: Watched,
        to_bytes: Callable[[], bytes],
    ) -> None:
        self._function = unless_overlapping(function, _refuse_overlap, watched)
        self._settings = settings  # torch's global ones, as they were when it was traced
        self._to_bytes = to_bytes

    def __call__(self, *args: Any) -> Any:
        if self._settings:
            check_global_guard(self._settings)
        return self._function(*args)

    @classmethod
    def of(cls, function: Callable[..., Any], graphs: Graphs, watched: Watched) -> "SavedFunction":
        settings = take_global_guard()
        return cls(
            function, settings, watched, lambda: _written(function, settings, watched, graphs)
        )

    @classmethod
    def serialize_compile_artifacts(cls, fn: "SavedFunction") -> bytes:
        try:
            return fn._to_bytes()
        except (BuildError, Unstorable) as error:
            raise RuntimeError(f"accel cannot save this function: {error}") from error

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "SavedFunction":
        try:
            return cls(*_read(data), lambda: data)
        except (BuildError, Unreadable) as error:
            raise RuntimeError(f"accel cannot load this function: {error}") from error


def _refuse_overlap(*_: Any) -> NoReturn:
    """The file does not hold the original function, to run in its place."""
    raise RuntimeError(
        "an input that this saved function writes overlaps another, unlike when it was traced: "
        "pass a copy of the one that it only reads"
    )


def _written(
    function: Callable[..., Any], settings: str | None, watched: Watched, graphs: Graphs
) -> bytes:
    order, records = list(graphs), []
    for compiled, traced in graphs.items():
        supply = compiled.supply
        text = codec.dumps((supply.graph, replace(supply.options, verify=False)))
        own, *inner = map(_plans, compiled.family(), traced)
        record = {"graph": text, "is_backward": supply.is_backward, "plans": own}
        records.append(record | {"plans_of_subgraphs": tuple(inner)})

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return order.index(value) if isinstance(value, CompiledGraph) else None

    Pickler(autograd := io.BytesIO()).dump(autograd_state(function))
    devices = dict.fromkeys(str(device) for each in graphs for device in each.supply.graph.devices)
    content = {
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "wrapper": wrapper_digest(),
        "settings": settings,
        "watched": tuple(watched),
        "devices": tuple(devices),
        "graphs": tuple(records),
        "autograd": autograd.getvalue(),
    }
    body = zlib.compress(codec.dumps(content).encode())
    return b"%s%d\n%s" % (_TITLE, FORMAT, codec.sealed(body))


def _plans(compiled: CompiledGraph, traced: Sequence[TracedRange]) -> tuple[bytes, ...]:
    plan_ahead(compiled.supply, traced)
    return tuple(each.package().to_bytes() for each in compiled.supply.built)


def _read(data: bytes) -> tuple[Callable[..., Any], str | None, Watched]:
    title, _, body = data.partition(b"\n")
    if not title.startswith(_TITLE) or not (version := title.removeprefix(_TITLE)).isdigit():
        raise Unreadable("it is damaged: it does not start as accel's files do")
    if int(version) != FORMAT:
        raise Unreadable(f"it has format {int(version)}, and this release reads format {FORMAT}")
    content = codec.loads(zlib.decompress(codec.unsealed(body)))
    if content["torch"] != str(torch.__version__):
        raise Unreadable(f"it needs torch {content['torch']}; here is {torch.__version__}")
    if (digest := wrapper_digest()) and content["wrapper"] not in (digest, None):
        if content["python"] != platform.python_version():
            raise Unreadable(f"it needs Python {content['python']}")
        raise Unreadable("it is damaged: its bytecode or its guards do not match their checksum")
    for device in content["devices"]:
        _check_device(device)
    graphs = [_graph(record) for record in content["graphs"]]

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> CompiledGraph:
            return graphs[place]

    function = from_autograd_state(Unpickler(io.BytesIO(content["autograd"])).load())
    return function, content["settings"], Watched(*content.get("watched", ()))


def _check_device(device: str) -> None:
    try:
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:  # by the type of device
        raise Unreadable(f"it needs the device {device}, which is not available") from error


def _graph(record: Mapping[str, Any]) -> CompiledGraph:
    graph, options = codec.loads(record["graph"])
    compiled, runtimes = CompiledGraph(graph, options, record["is_backward"]), Runtimes(options)
    stored = record["plans"], *record.get("plans_of_subgraphs", ())
    for member, plans in zip(compiled.family(), stored, strict=True):
        for package in map(Package.from_bytes, plans):
            if misfit := package.misfit(runtimes):
                raise Unreadable(misfit)
            member.supply.adopt(package, runtimes)
    return compiled
