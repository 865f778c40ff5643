"""`backward()`, inside `jit` and outside."""
