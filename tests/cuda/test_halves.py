"""Forward and backward halves of generated forms, on the GPU."""

import pytest
from halved_forms import FAMILIES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(4))
def test_generated_forms(family, seed, gpu):
    family(seed, "cuda")
