"""A model that a Megatron script names, or whose vocabulary it leaves to the tokenizer."""

import re

from meshplan.catalog.models import model_named, model_names
from meshplan.errors import InputError
from meshplan.launch_files.models import preset_called
from meshplan.launch_files.options import Options
from meshplan.spec.model import Model

_TOKENIZERS = {
    "gpt2bpetokenizer": ("GPT-2", 50257),
    "llama2tokenizer": ("Llama 2", 32000),
    "llama3tokenizer": ("Llama 3", 128256),
}
_CONVERTED = re.compile(r"[-_](mcore|megatron|hf-to|to-mcore|torch_dist)\b.*|/tokenizer\.\w+$|\.yaml$")


def preset_in(path: str | None) -> Model | None:
    """The preset that a Hugging Face id, a tokenizer or a converted checkpoint is named after."""
    return preset_called(_CONVERTED.sub("", path[-300:])) if path else None


def _of_same_size(model: Model) -> Model | None:
    size = model.layers, model.hidden, model.heads, model.kv_heads
    alike = [
        each
        for each in map(model_named, model_names())
        if (each.layers, each.hidden, each.heads, each.kv_heads) == size
        and (each.moe.experts if each.moe else each.ffn) == (model.moe.experts if model.moe else model.ffn)
    ]
    same = [each for each in alike if (each.window, each.traits) == (model.window, model.traits)]
    return next((group[0] for group in (alike, same) if len({each.vocab for each in group}) == 1), None)


def with_likely_vocabulary(model: Model, options: Options, notes: list[str]) -> Model:
    """Guess the vocabulary from the tokenizer's name or a preset of the same size, and say so in a note."""
    named, kind = preset_in(options.peek("--tokenizer-model")), options.peek("--tokenizer-type")
    if kind is None and options.has("--merge-file"):
        kind = "GPT2BPETokenizer"
    known = None if named else _TOKENIZERS.get((kind or "").lower())
    if not known and (like := named or _of_same_size(model) or preset_in(options.peek("--load"))):
        known = like.name, like.vocab
    if not known:
        raise InputError(
            "only the tokenizer knows the size of its vocabulary. Pass --vocab, as in --vocab 32000.",
            field="model.vocab",
        )
    source, vocab = known
    notes.append(f"The vocabulary is taken to be {source}'s, of {vocab:,} tokens. Pass --vocab if it is not.")
    return model.model_copy(update={"vocab": vocab})
