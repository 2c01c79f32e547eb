"""Megatron's flags as a model's shape."""

import ast
import re
from typing import Any

from meshplan.errors import InputError, shown
from meshplan.launch_files.config_format import Given
from meshplan.launch_files.models import lost_in
from meshplan.launch_files.options import Options
from meshplan.launch_files.scripts import plain_words
from meshplan.spec.model import Model
from meshplan.spec.patterns import dense_first, shortest_unit, spread_windows
from meshplan.spec.shapes import MAX_LAYERS
from meshplan.trainers.megatron.hybrids import chunks_in, read_hybrid, read_pattern
from meshplan.trainers.megatron.shape import (
    INDEXER_FLAGS,
    LAYERS_MODULE,
    LINEAR_FLAGS,
    MLA_FLAGS,
    TRAIT_FLAGS,
    has_idle_chunks,
    shape_settings,
)
from meshplan.trainers.megatron.vocabulary import preset_in, with_likely_vocabulary

_LEARNED = dict.fromkeys(("rope", "yarn", "mrope", "none", "alibi", "rotary"), False) | dict.fromkeys(
    ("learned_absolute", "absolute"), True
)
_UNREAD = ("--heterogeneous-layers-config-path", "--heterogeneous-layers-config-encoded-json")
_NAMES = ("--model", "--mcore-model", "--load", "--pretrained-checkpoint")


def _listed(node: ast.expr) -> list[int]:
    """The list that an expression such as [0]*3+[1]*58 stands for. It is parsed, never evaluated."""
    match node:
        case ast.List(items) if all(isinstance(item, ast.Constant) for item in items):
            return [int(bool(ast.literal_eval(item))) for item in items]
        case ast.BinOp(left, ast.Add(), right):
            return (_listed(left) + _listed(right))[: MAX_LAYERS + 1]
        case ast.BinOp(part, ast.Mult(), ast.Constant(int(n))) | ast.BinOp(
            ast.Constant(int(n)), ast.Mult(), part
        ):
            return (_listed(part) * min(n, MAX_LAYERS + 1))[: MAX_LAYERS + 1]
    raise ValueError


def _pattern(options: Options, flag: str, layers: int, letters: str) -> str:
    """One letter per layer: `letters[0]` where the flag gives 0, else `letters[1]`.

    N means every Nth layer.
    """
    text = options.text(flag)
    if text is None:
        return letters[1] * layers
    if "[" not in text:
        every = options.count(flag)
        marks = [
            at % every == 0 if flag == "--moe-layer-freq" else (at + 1) % every > 0 for at in range(layers)
        ]
        return "".join(letters[mark] for mark in marks)
    try:
        written = re.sub(r"[^][()+*,0-9 ]", "?", text[:10_000].strip("'\" "))
        listed = _listed(ast.parse(written, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        listed = []
    if len(listed) != layers:
        raise InputError(
            f"{flag} is {shown(text)}. Give a 0 or 1 for each of {layers} layers, as in [0]*3+[1]*58."
        )
    return "".join(letters[mark] for mark in listed)


def _read_attention(options: Options, layers: int, heads: int) -> dict[str, Any]:
    shape: dict[str, Any] = {"head_dim": options.whole("--kv-channels")}
    groups = options.whole("--num-query-groups") or 1
    shape["kv_heads"] = groups if options.present("--group-query-attention") else heads
    if options.present("--multi-latent-attention"):
        shape["mla"] = options.numbers(MLA_FLAGS)
    if window := options.text("--window-size"):
        left = window.strip("() ").partition(",")[0].strip()
        if not (left.isascii() and left.isdigit() and len(left) < 10):
            raise InputError(f"--window-size is {shown(window)}. Write it like 4095,0.")
        mixers = _pattern(options, "--window-attn-skip-freq", layers, "AW")
        if "W" in mixers:
            shape |= {"window": int(left) + 1, "window_layers": mixers.count("W")}
            shape["mixers"] = mixers != spread_windows(layers, mixers.count("W")) and shortest_unit(mixers)
    if options.peek("--experimental-attention-variant") == "gated_delta_net":
        options.accept("--experimental-attention-variant")
        shape["linear_attention"] = options.numbers(LINEAR_FLAGS)
        shape["mixers"] = shortest_unit(_pattern(options, "--linear-attention-freq", layers, "AL"))
    if options.peek("--experimental-attention-variant") == "dsa":
        shape |= _read_sparse(options, layers)
    return shape


def _read_sparse(options: Options, layers: int) -> dict[str, Any]:
    options.accept("--experimental-attention-variant", "--dsa-indexer-use-sparse-loss")
    if options.peek("--dsa-kernel-backend") != "none":
        options.accept("--dsa-kernel-backend")
    first = options.whole("--dsa-indexer-skip-topk-offset", least=0) or 1
    every = options.whole("--dsa-indexer-topk-freq") or 1
    mixers = "".join("R" if max(layer + 1 - first, 0) % every else "S" for layer in range(layers))
    return {
        "sparse": {key: options.count(flag) for flag, key in INDEXER_FLAGS.items()},
        "mixers": shortest_unit(mixers),
    }


def _read_experts(options: Options, layers: int, ffn: int, hybrid: str | None) -> dict[str, Any]:
    """`hybrid` is the feed-forward pattern of a model with Mamba layers."""
    experts = options.whole("--num-experts", least=0)
    if not experts:
        return {}
    pattern = hybrid or _pattern(options, "--moe-layer-freq", layers, "DE")
    # Pai-Megatron-Patch and MindSpeed count the first dense layers and the shared experts.
    dense = min(options.whole("--first-k-dense-replace", least=0) or 0, layers)
    pattern = "D" * dense + pattern[dense:]
    width = options.whole("--moe-ffn-hidden-size") or ffn
    shared = width * (options.whole("--n-shared-experts", least=0) or 0)
    moe = {
        "experts": experts,
        "top_k": options.whole("--moe-router-topk") or 2,
        "expert_ffn": width,
        "shared_ffn": options.whole("--moe-shared-expert-intermediate-size", least=0) or shared,
        "dense_layers": layers - pattern.count("E"),
        "latent": options.whole("--moe-latent-size"),
    }
    scattered = pattern != dense_first(layers, pattern.count("D"))
    return {"moe": moe, "feed_forwards": scattered and shortest_unit(pattern)}


def _read_traits(options: Options, shape: dict[str, Any]) -> list[str]:
    traits = [trait for flag, trait in TRAIT_FLAGS.items() if options.present(flag)]
    moe, own = shape.get("moe"), None
    if options.peek("--spec") == LAYERS_MODULE:
        own = options.words("--spec")[-1]
    if not options.present("--disable-bias-linear"):
        traits += ["qkv_bias", "out_bias", *(["expert_bias", "router_bias"] if moe else [])]
        traits += ["ffn_bias"] * (not moe or moe["dense_layers"] > 0)
    if options.choice("--normalization", {"LayerNorm": True, "RMSNorm": False}) is not False:
        traits.append("norm_bias")
    if options.present("--qk-layernorm") and "mla" not in shape:
        traits.append("full_qk_norm" if own == "full_qk_norm" else "head_qk_norm")
    traits += ["post_norms"] * (own == "post_norms") + ["mamba_conv_bias"] * ("mamba" in shape)
    traits += ["embedding_norm"] * options.present("--embed-layernorm")  # BigScience's fork
    if options.text("--softmax-type") == "learnable" and "mla" not in shape:
        traits.append("sinks")
    return traits


def _read_shape(options: Options, vocab: int) -> Model:
    if unread := next(filter(options.has, _UNREAD), None):
        raise InputError(f"the model of {unread} is not read from flags. Pass --model, with its config.json.")
    pattern, hidden = read_pattern(options), options.count("--hidden-size")
    layers = options.count("--num-layers", given=sum(chunks_in(pattern)) if pattern else None)
    hybrid = read_hybrid(options, pattern, hidden) if pattern else {}
    if layers > MAX_LAYERS:
        raise InputError(f"--num-layers is {layers}, over the limit of {MAX_LAYERS}. Lower it.")
    heads, swiglu = options.count("--num-attention-heads"), options.present("--swiglu")
    ffn = options.whole("--ffn-hidden-size") or (hidden * 8 // 3 // 64 * 64 if swiglu else 4 * hidden)
    learned = options.choice("--position-embedding-type", _LEARNED) is not False
    learned &= not options.present("--use-rotary-position-embeddings")
    shape = {
        "layers": layers,
        "hidden": hidden,
        "ffn": ffn,
        "heads": heads,
        "vocab": vocab,
        "mtp_layers": options.whole("--mtp-num-layers", least=0),
        "positions": learned and options.whole("--max-position-embeddings"),
        **_read_attention(options, layers, heads),
        **_read_experts(options, layers, ffn, hybrid.get("feed_forwards")),
        **hybrid,
    }
    shape = {key: value for key, value in shape.items() if value} | {
        "traits": _read_traits(options, shape),
        "gated": options.present("--quick-geglu") or swiglu,
        "tied": not options.present("--untie-embeddings-and-output-weights"),
    }
    return Model.parse(shape, at="model")


def read_model(options: Options, given: Given, notes: list[str]) -> Model | None:
    """The model. None if the flags do not give a shape and --model does."""
    options.accept("--vocab-size", "--padded-vocab-size")
    if not options.has("--hidden-size") and (given.model or not options.unresolved):
        return None if given.model else _named_model(options, notes)
    vocab = given.vocab or (given.model and given.model.vocab)
    vocab = vocab or options.whole("--vocab-size", flag="--vocab") or options.whole("--padded-vocab-size")
    try:
        model = _read_shape(options, vocab or 1)
    except InputError:
        if given.model:
            return None
        raise
    return model if vocab else with_likely_vocabulary(model, options, notes)


def _named_model(options: Options, notes: list[str]) -> Model:
    """Wrappers, and --use-checkpoint-args, take the shape from the checkpoint that they load."""
    name = next(filter(options.has, _NAMES), None)
    path = options.text(name, flag="--model") if name else None
    model = preset_in(path)
    if model is None:
        source = (
            f"it takes its model from {shown(path)}, which is no preset"
            if path
            else "--hidden-size is missing"
        )
        raise InputError(f"{source}. Pass --model, with a preset or a config.json.", field="model")
    if name != "--model":
        notes.append(
            f"The model is taken to be {model.name}, from the name in {name}. Pass --model if it is not."
        )
    return model


def lacks(model: Model, seq_len: int | None) -> list[str]:
    """The parts of the model that are lost when it is written as flags and read again."""
    options = Options()
    options.add_flags(plain_words(shape_settings(model, seq_len or 1)))
    try:
        lost = lost_in(model, _read_shape(options, model.vocab), seq_len)
    except InputError:  # a mix of parts that no flags describe
        return ["mixers"]
    return [
        key for key in lost if key != "chunked_window" or not (seq_len and has_idle_chunks(model, seq_len))
    ]
