"""Every workload, by name."""

from adapters import ADAPTERS
from masked import MASKED
from operators import CONVOLUTIONS, OPERATORS
from recurrences import RECURRENCES
from routed import ROUTED
from steps import STEPS
from streamed import STREAMED

# Operators written plainly, each against an expert's rewrite in PyTorch.
PLAIN = RECURRENCES | ROUTED | MASKED | STREAMED
# torch.compile would unroll a loop over tokens, and refuses the grouped product in float32.
EAGER_ONLY = {"mamba", "lstm", *ROUTED}

GROUPS = {"plain": PLAIN, "steps": STEPS, "operators": OPERATORS, "convolutions": CONVOLUTIONS}
WORKLOADS = {name: workload for group in GROUPS.values() for name, workload in group.items()}
WORKLOADS |= ADAPTERS  # These need peft and a download, so they run only by name.
