"""Runs a computation on the memory behind tensors. It knows nothing of `Tensor` or of arguments."""
