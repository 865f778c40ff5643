"""Tensors, and tracing a Python function into a graph: `jit`, `op`, `grad` and `scan`."""
