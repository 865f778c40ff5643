"""Forward and backward of transformers' models: eager, Inductor, and `torch.compile(backend="eingrad")`.

Each way runs in a process of its own with empty caches, and they take turns. Name models to run only those.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

WAYS = ("eager", "inductor", "eingrad")
TURNS = 5


def text(vocabulary, rows=4, length=128, labels=None):
    import torch

    ids, mask = torch.randint(5, vocabulary, (rows, length)), torch.ones(rows, length).long()
    mask[1::2, length * 3 // 4 :] = 0
    targets = ids.where(mask == 1, -100) if labels is None else torch.randint(2, (rows, *labels))
    return {"input_ids": ids, "attention_mask": mask, "labels": targets}


def floats(name, *shape, labels=()):
    import torch

    return {name: torch.randn(shape), "labels": torch.randint(2, (shape[0], *labels))}


def widths(hidden, inner, heads, layers):
    names = "hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"
    return dict(zip(names, (hidden, inner, heads, layers), strict=True))


# The published widths, with dropout as published. The deeper ones have fewer layers.
# fmt: off
MODELS = {
    "bert": ("BertForSequenceClassification", {"num_hidden_layers": 6}, lambda: text(30522, 8, labels=())),
    "gpt2": ("GPT2LMHeadModel", {"n_layer": 6}, lambda: text(50257, 2, 256)),
    "llama": ("LlamaForCausalLM", widths(576, 1536, 9, 8) | {"num_key_value_heads": 3, "vocab_size": 49152, "tie_word_embeddings": True}, lambda: text(49152, 2, 256)),
    "t5": ("T5ForConditionalGeneration", {"decoder_start_token_id": 0, "num_layers": 4}, lambda: text(32128, labels=(64,))),
    "vit": ("ViTForImageClassification", {"num_hidden_layers": 6}, lambda: floats("pixel_values", 4, 3, 224, 224)),
    "resnet": ("ResNetForImageClassification", {}, lambda: floats("pixel_values", 4, 3, 224, 224)),
    "whisper": ("WhisperForConditionalGeneration", {}, lambda: floats("input_features", 1, 80, 3000, labels=(64,))),
    "mixtral": ("MixtralForCausalLM", widths(512, 1792, 8, 4) | {"num_key_value_heads": 2}, lambda: text(32000, 2, 256)),
}
FURTHER = {
    "convnext": ("ConvNextForImageClassification", {}, lambda: floats("pixel_values", 4, 3, 224, 224)),
    "swin": ("SwinForImageClassification", {}, lambda: floats("pixel_values", 4, 3, 224, 224)),
    "mobilenet": ("MobileNetV2ForImageClassification", {}, lambda: floats("pixel_values", 8, 3, 224, 224)),
    "wav2vec2": ("Wav2Vec2ForSequenceClassification", {"num_hidden_layers": 4, "layerdrop": 0.0, "apply_spec_augment": False}, lambda: floats("input_values", 2, 48000)),
    "deberta": ("DebertaV2ForSequenceClassification", widths(768, 3072, 12, 4) | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 256, "pooler_hidden_size": 768}, lambda: text(30000, 8, labels=())),
    "gemma2": ("Gemma2ForCausalLM", widths(640, 2048, 4, 4) | {"num_key_value_heads": 1, "vocab_size": 32000}, lambda: text(32000, 2, 256)),
    "mamba": ("MambaForCausalLM", {"num_hidden_layers": 2}, lambda: text(50280, 2, 64)),
    "mamba2": ("Mamba2ForCausalLM", {"hidden_size": 768, "num_heads": 24, "n_groups": 1, "num_hidden_layers": 2, "chunk_size": 64}, lambda: text(32768, 2, 128)),
}
# fmt: on


def prepared(name, way):
    """A function that takes one step, and returns its seconds."""
    import torch
    import transformers

    kind, settings, make_batch = (MODELS | FURTHER)[name]
    torch.manual_seed(0)
    model = getattr(transformers, kind)
    model, batch = model(model.config_class(**settings)).train(), make_batch()
    model.config.use_cache = False

    @functools.cache
    def call():  # so that the first step includes whatever `torch.compile` imports
        return model if way == "eager" else torch.compile(model, backend=way)

    def step():
        start = time.perf_counter()
        model.zero_grad()
        call()(**batch).loss.backward()
        return time.perf_counter() - start

    return step


def serve(name, way):
    step = prepared(name, way)
    for _ in sys.stdin:
        print(json.dumps(step()), flush=True)


def measure(name, ways):
    """For each way, the seconds of its first step, and the median of its later ones."""
    with tempfile.TemporaryDirectory() as cache:
        names = ("TORCHINDUCTOR_CACHE_DIR", "EINGRAD_CACHE_DIR")
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        options["env"] = os.environ | {name: f"{cache}/{name}" for name in names}
        workers, times = {}, {way: [] for way in ways}
        for _ in range(TURNS + 2):
            for way in ways:
                if way not in workers:
                    command = [sys.executable, __file__, "--serve", name, way]
                    workers[way] = subprocess.Popen(command, **options)
                print(file=workers[way].stdin)
                times[way].append(json.loads(workers[way].stdout.readline()))
                time.sleep(0.2)  # until its idle threads stop spinning
        for worker in workers.values():
            worker.communicate()
    return {way: (own[0], statistics.median(own[2:])) for way, own in times.items()}


def main(names):
    from eingrad.schedules.machine import host

    print(f"{'':10}{'ms a step':>30}{'':8}{'first step, s':>20}")
    print(f"{'':10}" + "".join(f"{way:>10}" for way in (*WAYS, "ratio", *WAYS[1:], "ratio")))
    ratios = []
    for name in names or MODELS:
        (_, eager), (their_first, theirs), (first, ours) = measure(name, WAYS).values()
        ratios.append((min(eager, theirs) / ours, their_first / first))
        steps = "".join(f"{seconds * 1e3:10.0f}" for seconds in (eager, theirs, ours))
        firsts = f"{their_first:10.1f}{first:10.1f}{ratios[-1][1]:10.2f}"
        print(f"{name:10}{steps}{ratios[-1][0]:10.2f}{firsts}", flush=True)
    speed, start = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"geometric mean: {speed:.2f} a step, and {start:.2f} to the first\n{host()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    known = f"by default {', '.join(MODELS)}; also {', '.join(FURTHER)}"
    parser.add_argument("names", nargs="*", help=known)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - (MODELS | FURTHER).keys():
        parser.error(f"no model is called {', '.join(sorted(unknown))}")
    serve(*options.serve) if options.serve else main(options.names)
