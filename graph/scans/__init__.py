"""Scans: building one, the faster forms that it may be given, and its gradient."""
