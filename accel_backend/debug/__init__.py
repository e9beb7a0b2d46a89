"""Kernels held against PyTorch, saved as scripts and drawn. Compiling needs none of this."""
