"""Turns a kernel into loops. A schedule matches structure; its choices are defaults, or tuned."""
