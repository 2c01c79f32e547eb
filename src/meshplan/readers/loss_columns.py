"""Which of a table's columns hold size, tokens, FLOPs and loss, and in what unit."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Literal

from meshplan.readers.table_numbers import SCALES

ROLES = ("params", "tokens", "flops", "loss", "unique_tokens")

_FLOP_UNITS = {
    "gflop": 1e9,
    "tflop": 1e12,
    "pflop": 1e15,
    "petaflop": 1e15,
    "eflop": 1e18,
    "exaflop": 1e18,
    "zflop": 1e21,
    "pfday": 8.64e19,
}
_FILLER = "num number of in no total count train training trained final config summary value the"
_NAMES = {
    "params": "param, parameter, nparam, model size, model param, model parameter, active param, "
    "active parameter, non embedding param, non embedding parameter, nonembedding param, non emb param, "
    "param non embed, param active, param non embedding, trainable param, trainable parameter, "
    "numparam, modelsize, activated param, activated parameter, nonemb param, param nonemb, param non emb, "
    "param without embedding, param excl embedding, param excluding embedding, "
    "parameter non embedding, parameter without embedding, parameter excluding embedding",
    "tokens": "token, tok, ntoken, token seen, seen token, consumed token, token consumed, token processed, "
    "processed token, input token seen, dataset size, data size, dataset token, data token, token budget, "
    "numtoken",
    "flops": "flop, compute, compute flop, compute budget, flop budget, budget flop",
    "unique_tokens": "unique token, token unique, unique data, unique, unique dataset size",
}
# Letters and loose words count only where no column has a plainer name.
_LOOSE = {
    "n": "params",
    "size": "params",
    "d": "tokens",
    "c": "flops",
    "l": "loss",
    "u": "unique_tokens",
}
_LOSS = {"loss", "losse", "entropy", "crossentropy", "nll", "ce", "xent", "valloss", "evalloss", "trainloss"}
_BITS = {"bpb", "bpc"}  # bits a byte or a character: the loss, in another unit
_NOT_THE_LOSS = {"scale", "aux", "z", "std", "stderr", "weight", "coef", "coeff", "fn", "type", "balancing"}
_STATE = ("state", "status")


def _words(header: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", header[:200]).lower()
    spaced = re.sub(r"p(eta)?f(lops?)?(/s)?[ _-]?days?", "pfday", spaced)
    spaced = re.sub(r"(?<![a-z])no[ _-]?(?=emb)", "non ", spaced)  # elsewhere "no" is short for number
    words = re.findall(r"1e\d{1,2}|[^\W_]+", re.sub(r"(?:[×x] ?)?10\^", " 1e", spaced))
    return [word if word.endswith("ss") or len(word) < 4 else word.removesuffix("s") for word in words]


def _scale(word: str) -> float | None:
    return float(word) if re.fullmatch(r"1e\d{1,2}", word) else SCALES.get(word) or _FLOP_UNITS.get(word)


def unit_of(header: str) -> float:
    """1e9 for "Params (B)" or "tokens_billions", and 1 where the header names no unit."""
    words = _words(header)
    scales = [_scale(word) for word in words if len(words) > 1 or word in _FLOP_UNITS]
    return next((scale for scale in reversed(scales) if scale), 1)


def _core(words: Sequence[str]) -> str:
    kept = ["flop" if word in _FLOP_UNITS else word for word in words if word not in _FILLER.split()]
    kept = [word for word in kept if not _scale(word)]
    return " ".join(dict.fromkeys([word for word in kept if word not in ("n", "d", "c", "u")] or kept))


def in_bits(header: str) -> bool:
    words = _words(header)
    return bool(_BITS.intersection(words)) or "bit per" in " ".join(words)


def counted_in(header: str) -> Literal["all", "non-embedding", "active"]:
    """Which parameters a column of sizes counts."""
    text = " ".join(_words(header))
    if re.search(r"\b(non|without|w o|excl\w*|ex) ?emb|\b(transformer|backbone)\b", text):
        return "non-embedding"
    return "active" if re.search(r"\bactiv(e|ated)\b", text) else "all"


_PLAIN = {_core(name.split()): role for role, names in _NAMES.items() for name in names.split(", ")}


@lru_cache(maxsize=4096)
def _role(header: str) -> tuple[str, bool] | None:
    """The role that a header suggests, and whether it does so plainly."""
    words = _words(header)
    if _LOSS.intersection(words):
        band = header.endswith(("__MIN", "__MAX"))  # Weights & Biases adds these beside a metric
        return None if band or _NOT_THE_LOSS.intersection(words) else ("loss", True)
    if in_bits(header):
        return None if _NOT_THE_LOSS.intersection(words) else ("loss", False)
    last_part = _words(re.split(r"[./]", header[:200])[-1])
    per_something = "/" in header and len(last_part) == 1 and _core(_words(header.split("/")[0])) in _PLAIN
    for core in (_core(words), "" if per_something else _core(last_part)):
        if core in _PLAIN:
            return _PLAIN[core], True
    if _core(words) in _LOOSE:
        return _LOOSE[_core(words)], False
    return ("state", True) if header.lower() in _STATE else None


def candidates(header: Sequence[str], named: Mapping[str, str]) -> dict[str, list[int]]:
    """For each role that is present, the columns that may hold it. `named` columns are the user's choice."""
    found: dict[str, list[int]] = {}
    for role, wanted in named.items():
        exact = [index for index, text in enumerate(header) if text == wanted.strip()]
        found[role] = exact or [i for i, text in enumerate(header) if text.lower() == wanted.strip().lower()]
    taken = {index for columns in found.values() for index in columns}
    roles = [(index, _role(text)) for index, text in enumerate(header) if index not in taken]
    for plainly in (True, False):
        settled = set(found)
        for index, suggested in roles:
            if suggested and suggested[1] == plainly and suggested[0] not in settled:
                found.setdefault(suggested[0], []).append(index)
    if "flops" in named and "tokens" not in named and "params" in found:
        found.pop("tokens", None)
    return {role: columns for role, columns in found.items() if columns}
