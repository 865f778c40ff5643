"""Sizes that change from call to call: `packing.py` comes first in the pipeline, and `bounding.py` late.

In between, the passes see a `Length` wherever a size is not known.
"""

from .bounding import bound_lengths
from .packing import pack_rows

__all__ = ["bound_lengths", "pack_rows"]
