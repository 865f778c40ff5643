"""A training step of a pretrained model's LoRA adapters, against transformers with peft."""

from dataclasses import dataclass

import numpy as np
from steps import Training

RANK = 8
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class AdapterStep(Training):
    """Every linear layer but the output has an adapter. All arithmetic is in float32."""

    source: str
    batch: int
    context: int
    weights: float  # that each token is multiplied by
    tolerance = 1e-3
    comparable = slice(None)

    @property
    def flops(self):
        """Of the frozen weights, which need no gradient of their own."""
        return 4 * self.batch * self.context * self.weights

    def data(self):
        tokens = np.random.default_rng(0).integers(30000, size=(self.batch, self.context + 1))
        return tokens[:, :-1].copy(), tokens[:, 1:].copy()

    def initial_weights(self, name, shape):
        """The same in both libraries, whose names for an adapter differ only at their ends."""
        own = name[name.index("layers.") : name.index("lora_") + len("lora_A")]
        draws = np.random.default_rng(list(own.encode())).standard_normal(shape, np.float32)
        return draws * (0.02 if own.endswith("A") else 0.0)

    def model(self, library):
        if hasattr(library.nn, "Llama"):  # as `eingrad train --lora` loads it
            model = library.nn.Llama.from_pretrained(self.source, dtype="auto")
            return library.nn.add_lora(model, RANK).train()
        import peft
        import transformers

        class Logits(library.nn.Module):
            def __init__(self, inner):
                super().__init__()
                self.inner = inner

            def forward(self, tokens):
                return self.inner(tokens, use_cache=False).logits

        model = transformers.AutoModelForCausalLM.from_pretrained(self.source, dtype="float32")
        settings = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
        return Logits(peft.get_peft_model(model, settings)).train()


ADAPTERS = {
    "lora": AdapterStep(SMOLLM2, 4, 128, 134.5e6),
    "lora-long": AdapterStep(SMOLLM2, 1, 1024, 134.5e6),
}
