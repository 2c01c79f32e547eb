"""Training text as tokens, and the batches of each step, which no layout changes."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from meshplan.errors import InputError
from meshplan.readers.text import MIB, read_text
from meshplan.spec.job import Job, Workload

Tokens = NDArray[np.uint8]

MAX_TEXT_BYTES = 64 * MIB
_BYTES = 256


def corpus_for(job: Job, text: Path | None, seed: int) -> Tokens:
    """A file's text, one token for each byte of its UTF-8; or else made-up words."""
    seq_len, vocab = job.workload.seq_len, job.model.vocab
    if text is None:
        return _made_up(max(2 * seq_len, 2**16), min(vocab, _BYTES), seed)
    tokens = np.frombuffer(read_text(text, limit=MAX_TEXT_BYTES).encode(), dtype=np.uint8)
    if len(tokens) <= seq_len:
        raise InputError(
            f"{text} has {len(tokens)} bytes, too few for seq_len {seq_len}. Give a longer text."
        )
    if tokens.max() >= vocab:
        raise InputError(f"model.vocab is {vocab}, too small for the bytes of {text}. Raise it to {_BYTES}.")
    return tokens


def _made_up(length: int, symbols: int, seed: int) -> Tokens:
    """Random words from a small dictionary, so that there is something to learn."""
    random = np.random.default_rng(seed)
    words = random.integers(symbols, size=(32, 8), dtype=np.uint8)
    text: Tokens = random.choice(words, length // words.shape[1]).flatten()
    return text


def batch_of(corpus: Tokens, workload: Workload, seed: int, step: int) -> NDArray[np.int64]:
    """A step's sequences, each with one token more to serve as the last target."""
    starts = np.random.default_rng([seed, step]).integers(
        len(corpus) - workload.seq_len, size=workload.global_batch
    )
    return np.lib.stride_tricks.sliding_window_view(corpus, workload.seq_len + 1)[starts].astype(np.int64)
