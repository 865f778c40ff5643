"""Passes, each of which turns a graph of values into a better one with the same results."""
