"""A call of a `jit` function: takes its arguments apart, finds or makes its trace, and runs that."""
