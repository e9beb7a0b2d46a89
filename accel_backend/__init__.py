"""A torch.compile backend that fuses through topk, amax, select and matmul.

The names here are the public interface, with those of `accel_backend.nki`.
"""

from accel_backend.errors import UnsupportedError
from accel_backend.explanation import explain

__all__ = ["UnsupportedError", "explain"]
