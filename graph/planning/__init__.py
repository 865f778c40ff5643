"""From a simplified graph to kernels, their order, and the memory that they use."""
