"""AOTAutograd's cache, cache artifacts and saved functions."""

import contextlib
import hashlib
import inspect
import json
import traceback
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._functorch._aot_autograd import autograd_cache
from torch._inductor import codecache
from torch._inductor.output_code import OutputCode
from torch.compiler._cache import CacheArtifactManager

try:
    from torch._dynamo.aot_compile_types import SerializableCallable
except ImportError:  # a release with no `aot_compile`
    SerializableCallable = object  # type: ignore[assignment, misc]

NotCacheable = autograd_cache.BypassAOTAutogradCache
_config: Any = torch._functorch.config


def caches_are_on() -> bool:
    return autograd_cache.should_use_local_autograd_cache()


def is_compiling_to_save() -> bool:
    return getattr(_config, "bypass_autograd_cache_key", False)


@contextlib.contextmanager
def autograd_cache_under(key: str | None) -> Iterator[None]:
    """Inside, AOTAutograd looks for its graphs in its cache, or pickles them into it."""
    settings = {"bundled_autograd_cache": True, "force_autograd_cache": True}
    compiler: dict[str, Any] = {}
    if is_compiling_to_save():  # which takes the graphs from a cache entry that it has just made
        key = uuid.uuid4().hex
        settings["enable_autograd_cache"], compiler["force_disable_caches"] = True, False
    elif not key:
        settings["enable_autograd_cache"] = False
    compiler["cache_key_tag"] = f"{torch.compiler.config.cache_key_tag}accel {key}"
    if not all(hasattr(_config, name) for name in settings):
        yield
        return
    compiler_config: Any = torch.compiler.config
    own_key = mock.patch.object(autograd_cache, "AOTAutogradCacheDetails", _KeyWithoutInductor)
    with _config.patch(settings), compiler_config.patch(compiler), own_key:
        yield


class _KeyWithoutInductor(autograd_cache.AOTAutogradCacheDetails):
    """torch's key also describes Inductor, which takes longer to import than Dynamo to trace.

    Older releases have no method for that part, and so keep it.
    """

    def __init__(self, gm: Any, example_inputs: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(gm, example_inputs, *args, **kwargs)
        self.sharing = _sharing([x for x in example_inputs if isinstance(x, torch.Tensor)])

    def get_triton_source_codes_from_gm(self, gm: Any) -> list[str]:
        return []  # a graph that launches a user's Triton kernel is never stored

    def _init_fx_graph_hash_details(self, gm: Any, example_inputs: Any, fx_config: Any) -> None:
        try:
            codecache.FxGraphCache._check_can_cache(gm, example_inputs, fx_config)
        except codecache.BypassFxGraphCache as error:
            raise NotCacheable(str(error)) from error
        if not all(isinstance(x, torch.Tensor | torch.SymInt | int | None) for x in example_inputs):
            raise NotCacheable("an input is neither a tensor nor an integer")
        self.gm, self.example_inputs = gm, example_inputs
        self.surroundings = (
            torch.compiler.config.cache_key_tag,
            str(torch.__version__),
            torch.version.git_version,
            torch.get_default_dtype(),
            str(torch.get_default_device()),
            torch.cuda.current_device() if torch.cuda.is_initialized() else 0,
        )


def _sharing(tensors: list[torch.Tensor]) -> list[list[tuple[int, str]]]:
    """The groups of inputs that share memory, in which a write to one may show in another."""
    groups = defaultdict(list)
    for place, x in enumerate(tensors):
        if x.layout == torch.strided:
            groups[x.untyped_storage()._cdata].append((place, str(x.storage_offset())))
    return [group for group in groups.values() if len(group) > 1]


class CacheableGraph(OutputCode):
    """A compiled graph that AOTAutograd's cache can hold. It is never copied."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__
    __repr__ = object.__repr__

    def __init__(self) -> None:
        self._boxed_call = True  # on the instance, whose attributes torch's wrappers copy

    def __copy__(self) -> "CacheableGraph":
        return self

    def __deepcopy__(self, _: Any) -> "CacheableGraph":
        return self

    def prepare_for_serialization(self) -> None:
        """Of the guards that tracing adds, torch's cache replays only those on integers."""
        context: Any = torch._guards.TracingContext.try_get()
        if context and not is_compiling_to_save():
            sizes = context.fake_mode.shape_env
            guarded = (symbol for guard in sizes.guards for symbol in guard.expr.free_symbols)
            if not all(symbol.is_integer for symbol in (*guarded, *sizes.replacements)):
                raise NotCacheable("the graph relies on the value of a Python float")
            if context.guards_context.aotautograd_guards:
                raise NotCacheable("the graph relies on how its inputs overlap")

    def post_compile(self, *_: Any, **__: Any) -> None:
        pass


def autograd_state(function: Any) -> Any:
    """What AOTAutograd needs to wrap its compiled graphs again, with those graphs in it."""
    return function.serialize()


def from_autograd_state(state: Any) -> Callable[..., Any]:
    from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry

    return deserialize_bundled_cache_entry(state)


def take_global_guard() -> str | None:
    """Takes from the function being compiled its guard on grad mode, autocast and the like.

    That guard also fixes the thread count, which a saved function must be free to change.
    """
    if not (captured := _local_of("aot_compile_fullgraph", "graph_capture_output")):
        return None
    guards = captured.output_graph.guards
    for guard in [each for each in guards if each.create_fn_name() == "GLOBAL_STATE"]:
        guards.inner.discard(guard)
    return captured.output_graph.global_state_guard.__getstate__()


def check_global_guard(state: str) -> None:
    guard = _global_guard(state, torch.get_num_threads())
    if not guard.check():
        raise RuntimeError(f"GuardManager check failed: GLOBAL_STATE changed: {guard.reason()}")


@lru_cache(maxsize=64)
def _global_guard(state: str, threads: int) -> Any:
    guard: Any = torch._C._dynamo.guards.GlobalStateGuard()
    guard.__setstate__(json.dumps(json.loads(state) | {"num_threads": threads}))
    return guard


def wrapper_digest() -> str | None:
    """Of the bytecode and the guards that torch is saving or loading, and itself never checks."""
    if not (state := _local_of("serialize", "state") or _local_of("deserialize", "state")):
        return None
    code = state["runtime_env"].bytecode
    names = ("code", "names", "varnames", "freevars", "cellvars", "argcount", "stacksize", "flags")
    parts = [getattr(code, f"co_{name}", None) for name in (*names, "exceptiontable")]
    constants = [each for each in code.co_consts if isinstance(each, int | float | str)]
    return hashlib.sha256(ascii((parts, constants, state["guards_state"])).encode()).hexdigest()


def _local_of(function: str, name: str) -> Any:
    """A variable of a function of `aot_compile` that has called us, which passes on too little."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_torchs = frame.f_globals.get("__name__") == "torch._dynamo.aot_compile"
        if is_torchs and frame.f_code.co_name == function:
            return frame.f_locals.get(name)
    return None


def carry_artifact(key: str, content: bytes) -> None:
    """Has `save_cache_artifacts` include the bytes.

    They go as one of torch's own kinds. With a kind of our own, `load_cache_artifacts` would reject
    the whole archive in a process that has not yet imported accel.
    """
    kind = autograd_cache.AOTAutogradCacheArtifact.type()
    CacheArtifactManager.record_artifact(kind, f"accel{key}", content)


def carried_artifacts(key: str) -> list[Path]:
    """Where `load_cache_artifacts` has put them."""
    folder = autograd_cache.AOTAutogradCache._get_tmp_dir_for_key(f"accel{key}")
    return sorted(Path(folder).glob("[!.]*"))
