"""Tensors, tracing, and running compiled programs."""
