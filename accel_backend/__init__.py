"""A torch.compile backend that fuses through topk, amax, select and matmul.

The names here are the public interface, with those of `accel_backend.nki`.
"""

from accel_backend.errors import MismatchError, UnsupportedError
from accel_backend.explanation import explain
from accel_backend.user_rules import register_rule

__all__ = ["MismatchError", "UnsupportedError", "explain", "register_rule"]
