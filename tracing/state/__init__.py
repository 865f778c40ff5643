"""Follows the Python state that a traced function reads and writes. See docs/architecture.md."""
