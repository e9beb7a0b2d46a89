"""The NKI target: kernels for AWS Trainium."""
