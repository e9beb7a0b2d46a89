"""A stand-in GPU, which executes the PTX that Triton compiles. See README.md."""
