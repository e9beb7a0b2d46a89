"""From an ATen graph to a plan: which operators become which kernels, and in what order."""
