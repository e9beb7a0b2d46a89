"""The passes from a group of tensors to kernels. None of them knows a target."""
