"""Runs programs on NVIDIA GPUs, through the CUDA driver."""
