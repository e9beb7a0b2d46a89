"""The targets, which choose schedules and print kernels."""
