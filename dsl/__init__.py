"""Index notation: expressions, stages, their derivatives, and a NumPy interpreter."""
