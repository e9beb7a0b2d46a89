"""A torch.compile backend that fuses through topk, amax, select and matmul.

The names here are the public interface, with those of `accel_backend.nki`.
"""

from accel_backend import name_clash as _name_clash  # noqa: F401  (before `lowering` is imported)
from accel_backend.errors import MismatchError, UnsupportedError
from accel_backend.frontend.user_rules import register_rule
from accel_backend.tools.explanation import explain

__all__ = ["MismatchError", "UnsupportedError", "explain", "register_rule"]
