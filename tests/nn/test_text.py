import re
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


@pytest.mark.bulk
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


RUSSIAN = "Мы учим маленькую модель писать текст, и каждый день она делает это немного лучше.\n" * 9
CHINESE = "我们正在训练一个很小的语言模型，它每天都能写出更好的句子。\n" * 9  # noqa: RUF001
ASCII = "A long preface, in plain English.\n" * 10_000


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (RUSSIAN, "windows-1251"),
        (RUSSIAN, "koi8-r"),
        (RUSSIAN, "utf-32"),
        (CHINESE, "gbk"),
        (CHINESE, "utf-16"),
        (ASCII + RUSSIAN, "windows-1251"),
        (ASCII + CHINESE, "gbk"),
    ],
    ids=lambda x: x if len(x) < 20 else len(x),
)
def test_another_encoding_is_found_and_named(text, encoding, tmp_path, capsys):
    (path := tmp_path / "text").write_bytes(text.encode(encoding))
    assert read_text(path) == text
    named = re.search(r"read as (\S+);", capsys.readouterr().err)[1]
    assert read_text(path, named) == text and not capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    ["1 +AGE- 2 +ZeVnLIqe- " * 9, "GIF89a é", "Ã©Ã¨ " * 9, "\x1b$B\x1b(B", ASCII + "é"],
    ids=len,
)
def test_valid_utf8_is_read_as_that_whatever_it_looks_like(text, tmp_path, capsys):
    (path := tmp_path / "text").write_bytes(text.encode())
    assert read_text(path) == text and not capsys.readouterr().err


@pytest.mark.parametrize("fault", [b"\xd0", b"caf\xe9 au lait\n"])
@pytest.mark.parametrize("text", [RUSSIAN, "Un café.\n" * 9], ids=len)
def test_damaged_utf8_is_refused_with_its_line(text, fault, tmp_path):
    (path := tmp_path / "text").write_bytes(text.encode() + fault)
    with pytest.raises(eg.FileError, match=r"line 10 .* not valid UTF-8"):
        read_text(path)
