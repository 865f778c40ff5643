"""Tuning records that ship with eingrad, in a file for each kind of processor."""
