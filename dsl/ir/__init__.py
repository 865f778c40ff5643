"""The intermediate representation: expressions, stages and kernels, and what reads them."""
