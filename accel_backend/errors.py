"""The errors that accel raises."""


class UnsupportedError(RuntimeError):
    """Under `strict`: a selection or a product was left to eager, or a kernel failed to build."""


class MismatchError(RuntimeError):
    """Under `verify`: a kernel's results are not eager's."""


class BuildError(RuntimeError):
    """A kernel could not be built or loaded. The message names the tool at fault."""

    def __init__(self, message: str, kernel: str | None = None) -> None:
        super().__init__(message)
        self.kernel = kernel


class IndexOutOfRange(IndexError, RuntimeError):
    """Eager raises the one or the other, depending on the operator. A fused kernel raises both."""
