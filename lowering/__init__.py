"""The compiler: from ATen operators to kernel source."""
