"""Every workload, by name."""

from operators import CONVOLUTIONS, OPERATORS
from steps import STEPS

GROUPS = {"steps": STEPS, "operators": OPERATORS, "convolutions": CONVOLUTIONS}
WORKLOADS = {name: workload for group in GROUPS.values() for name, workload in group.items()}
