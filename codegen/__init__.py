"""Hands scheduled kernels to TVM, and keeps the results on disk."""
