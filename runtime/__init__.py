"""Devices, their memory, and launching compiled programs on them."""
