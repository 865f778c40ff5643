"""Sizes that change from call to call: `packing.py` comes first in the pipeline, and the others late.

In between, the passes see a `Length` wherever a size is not known.
"""

from .bounding import bound_lengths
from .fitting import find_live_shapes, fit_to_arrays
from .packing import pack_rows

__all__ = ["bound_lengths", "find_live_shapes", "fit_to_arrays", "pack_rows"]
