"""Tools for looking at a program and improving it: `explain`, `profile`, `gradcheck`, `tune`."""
