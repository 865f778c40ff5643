"""Writes generated programs, with PyTorch's results, to the file that is named."""

import pickle
import sys
import warnings
from pathlib import Path

from programs import Program

COUNT = 20

if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    programs = map(Program.generated, range(COUNT))
    cases = [(program.source, program.expected, program.tolerance) for program in programs]
    Path(sys.argv[1]).write_bytes(pickle.dumps(cases))
