"""What a traced graph depends on, beyond what torch puts in the key of AOTAutograd's cache."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule

from accel_backend.options import Options
from accel_backend.storage.codec import Unstorable
from accel_backend.storage.fingerprints import fingerprint, own_source
from accel_backend.torch_compat import is_foreign_operator, operator_definition, user_line


def trace_key(
    module: GraphModule, options: Options, frozen: tuple[int, ...], rules: Mapping[Any, Any]
) -> str | None:
    """None if it cannot be told, and the graph must then be traced again."""
    graphs = [each for each in module.modules() if isinstance(each, GraphModule)]
    nodes = [node for each in graphs for node in each.graph.nodes]
    held = (getattr(g, n.target, None) for g in graphs for n in g.graph.find_nodes(op="get_attr"))
    if not all(isinstance(each, GraphModule) for each in held):  # torch's key has no values
        return None
    foreign = list(dict.fromkeys(n.target for n in nodes if is_foreign_operator(n.target)))
    if not all(map(operator_definition, foreign)):
        return None
    # Messages name the user's lines, whose folder may differ on the machine that reads the cache.
    lines = "\n".join(os.path.basename(user_line(node)[0]) for node in nodes)
    try:
        return fingerprint(
            own_source(), repr(options), frozen, dict(rules), foreign, lines, _settings()
        )
    except Unstorable:
        return None


def _settings() -> tuple[object, ...]:
    """Those that decide which operators a composite one, such as attention, is traced as."""
    cuda = torch.backends.cuda
    return (
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.math_sdp_enabled(),
        bool(torch.backends.mkldnn.enabled),
        torch.backends.cudnn.enabled,
        torch.is_inference_mode_enabled(),
    )
