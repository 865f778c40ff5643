"""Products whose operand is chosen by data, as an expert's weights are, become plain contractions."""
