"""Benchmarks, and the workloads and models that they and the tests share."""
