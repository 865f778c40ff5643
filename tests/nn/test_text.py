import tracemalloc

import numpy as np
import pytest

import eingrad as eg
from eingrad.nn.text import IGNORED, Alphabet, Corpus, read_text

TEXT = "Café “naïve” – 3 €\nsecond line\n\nend\n"  # noqa: RUF001


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "windows-1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "text.txt"
    path.write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(path) == TEXT


def test_tokens_round_trip_and_unknown_characters_are_named():
    alphabet = Alphabet.of(TEXT + "🙂")
    assert "".join(alphabet.stream(alphabet.encode("🙂 Café"))) == "🙂 Café"
    with pytest.raises(eg.ArgumentError, match="never seen 'Z'"):
        alphabet.encode("Z")


@pytest.mark.parametrize("length", [90, 1000, 1013])
def test_validation_predicts_each_token_of_the_last_tenth_once(length):
    corpus = Corpus("".join(chr(0x100 + k) for k in range(length)), 8)
    targets = np.concatenate([t.ravel() for _, t in corpus.validation_batches(3)])
    assert targets[targets != IGNORED].tolist() == list(range(int(length * 0.9) + 1, length))
    for step in range(50):
        tokens, successors = corpus.training_batch(4, 0, step)
        assert (successors == tokens + 1).all() and successors.max() < int(length * 0.9)


@pytest.mark.parametrize(("ending", "most"), [("", 2.5), ("🙂", 8.1)])
def test_a_100_mb_corpus_takes_a_few_times_its_size(ending, most, tmp_path):
    """One emoji makes Python take four bytes for every character."""
    (tmp_path / "text").write_bytes(
        b"A line of some thirty-eight letters...\r\n" * 2_500_000 + ending.encode()
    )
    tracemalloc.start()
    try:
        corpus = Corpus(read_text(tmp_path / "text"), 64)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(corpus.training) > 87e6 and peak < most * 100e6
