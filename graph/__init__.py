"""The graph of stages: reverse mode, simplification, fusion into kernels, and the memory plan."""
