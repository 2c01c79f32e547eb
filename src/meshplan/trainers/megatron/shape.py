"""A model's shape as Megatron's flags, and back."""

import ast
import re
from itertools import groupby
from typing import Any

from meshplan.errors import InputError, shown
from meshplan.launch_files.config_format import Given
from meshplan.launch_files.models import lost_in, preset_called, preset_like
from meshplan.launch_files.options import Options, Settings
from meshplan.launch_files.scripts import plain_words
from meshplan.spec.model import Model
from meshplan.spec.patterns import dense_first, shortest_unit, spread_windows
from meshplan.spec.shapes import MAX_LAYERS

_SWITCHES = {
    "--add-qkv-bias": "qkv_bias",
    "--attention-output-gate": "attention_gate",
    "--moe-shared-expert-gate": "shared_expert_gate",
}
# Each flag's key, and Megatron's default for it.
_MLA = {
    "--q-lora-rank": ("q_rank", 0),
    "--kv-lora-rank": ("kv_rank", 32),
    "--qk-head-dim": ("nope_dim", 128),
    "--qk-pos-emb-head-dim": ("rope_dim", 64),
    "--v-head-dim": ("v_dim", 128),
}
_LINEAR = {
    "--linear-num-value-heads": ("heads", 32),
    "--linear-value-head-dim": ("head_dim", 128),
    "--linear-num-key-heads": ("key_heads", 16),
    "--linear-key-head-dim": ("key_dim", 128),
    "--linear-conv-kernel-dim": ("conv", 4),
}
_POSITIONS = dict.fromkeys(("rope", "yarn", "mrope", "none", "alibi", "rotary"), False) | {
    "learned_absolute": True
}
_GPT2_VOCAB = 50257
_UNREAD = ("--hybrid-layer-pattern", "--hybrid-override-pattern", "--heterogeneous-layers-config-path")


def _pattern_text(pattern: str, letter: str) -> str:
    unit = shortest_unit(pattern)
    if unit == letter * (len(unit) - 1) + "A":  # Megatron extends only this form to multi-token prediction
        return str(len(unit))
    unit = unit if len(pattern) % len(unit) == 0 else pattern
    runs = "+".join(f"[{int(kind == letter)}]*{len(list(run))}" for kind, run in groupby(unit))
    return runs if unit == pattern else f"({runs})*{len(pattern) // len(unit)}"


def _attention_settings(model: Model) -> Settings:
    mixers, grouped = model.mixer_pattern, model.kv_heads != model.heads
    settings: Settings = {"--qk-layernorm": "head_qk_norm" in model.traits or bool(model.mla)}
    if model.mla:
        settings["--multi-latent-attention"] = True
        settings |= {flag: getattr(model.mla, key) for flag, (key, _) in _MLA.items()}
        settings["--q-lora-rank"] = model.mla.q_rank or None
    else:
        settings |= {"--group-query-attention": grouped, "--num-query-groups": grouped and model.kv_heads}
        settings["--kv-channels"] = model.head_dim
    if model.window and "W" in mixers:
        settings["--window-size"] = f"{model.window - 1},0"  # the keys before the query itself
        settings["--window-attn-skip-freq"] = set(mixers) != {"W"} and _pattern_text(mixers, "W")
    if model.linear_attention:
        settings["--experimental-attention-variant"] = "gated_delta_net"
        settings["--linear-attention-freq"] = _pattern_text(mixers, "L")
        settings |= {flag: getattr(model.linear_attention, key) for flag, (key, _) in _LINEAR.items()}
    return settings | {"--softmax-type": "sinks" in model.traits and "learnable"}


def shape_settings(model: Model, seq_len: int) -> Settings:
    settings: Settings = {
        "--num-layers": model.layers,
        "--hidden-size": model.hidden,
        "--ffn-hidden-size": model.ffn,
        "--num-attention-heads": model.heads,
        **_attention_settings(model),
        "--vocab-size": model.vocab,
        "--untie-embeddings-and-output-weights": not model.tied,
        "--swiglu": model.gated,
        "--normalization": "LayerNorm" if "norm_bias" in model.traits else "RMSNorm",
        "--disable-bias-linear": "out_bias" not in model.traits,
        **{flag: trait in model.traits for flag, trait in _SWITCHES.items()},
        "--position-embedding-type": "learned_absolute" if model.positions else "rope",
        "--max-position-embeddings": max(model.positions or 0, seq_len),
        "--mtp-num-layers": model.mtp_layers or None,
    }
    if moe := model.moe:
        settings |= {
            "--num-experts": moe.experts,
            "--moe-router-topk": moe.top_k,
            "--moe-router-pre-softmax": moe.top_k == 1,  # Megatron insists, or the router gets no gradient
            "--moe-ffn-hidden-size": moe.expert_ffn,
            "--moe-shared-expert-intermediate-size": moe.shared_ffn or None,
            "--moe-latent-size": moe.latent,
            "--moe-layer-freq": moe.dense_layers > 0 and _pattern_text(model.feed_forward_pattern, "E"),
        }
    return {flag: value for flag, value in settings.items() if value is not None and value is not False}


def lacks(model: Model, seq_len: int | None) -> list[str]:
    options = Options()
    options.add_flags(plain_words(shape_settings(model, seq_len or 1)))
    return lost_in(model, _read_shape(options, model.vocab), seq_len)


def _listed(node: ast.expr) -> list[int]:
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
    """`letters` are for 0 and for 1. A plain number N marks every Nth layer."""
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
        shape["mla"] = options.numbers(_MLA)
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
        shape["linear_attention"] = options.numbers(_LINEAR)
        shape["mixers"] = shortest_unit(_pattern(options, "--linear-attention-freq", layers, "AL"))
    return shape


def _read_experts(options: Options, layers: int, ffn: int) -> dict[str, Any]:
    experts = options.whole("--num-experts", least=0)
    if not experts:
        return {}
    pattern = _pattern(options, "--moe-layer-freq", layers, "DE")
    moe = {
        "experts": experts,
        "top_k": options.whole("--moe-router-topk") or 2,
        "expert_ffn": options.whole("--moe-ffn-hidden-size") or ffn,
        "shared_ffn": options.whole("--moe-shared-expert-intermediate-size", least=0) or 0,
        "dense_layers": pattern.count("D"),
        "latent": options.whole("--moe-latent-size"),
    }
    scattered = pattern != dense_first(layers, pattern.count("D"))
    return {"moe": moe, "feed_forwards": scattered and shortest_unit(pattern)}


def _read_traits(options: Options, shape: dict[str, Any]) -> list[str]:
    traits = [trait for flag, trait in _SWITCHES.items() if options.present(flag)]
    moe = shape.get("moe")
    if not options.present("--disable-bias-linear"):
        traits += ["qkv_bias", "out_bias", *(["expert_bias", "router_bias"] if moe else [])]
        traits += ["ffn_bias"] * (not moe or moe["dense_layers"] > 0)
    if options.choice("--normalization", {"LayerNorm": True, "RMSNorm": False}) is not False:
        traits.append("norm_bias")
    if options.present("--qk-layernorm") and "mla" not in shape:
        traits.append("head_qk_norm")
    if options.text("--softmax-type") == "learnable" and "mla" not in shape:
        traits.append("sinks")
    return traits


def _read_shape(options: Options, vocab: int) -> Model:
    if unread := next(filter(options.has, _UNREAD), None):
        raise InputError(f"the model of {unread} is not read from flags. Pass --model, with its config.json.")
    layers, hidden = options.count("--num-layers"), options.count("--hidden-size")
    if layers > MAX_LAYERS:
        raise InputError(f"--num-layers is {layers}, over the limit of {MAX_LAYERS}. Lower it.")
    heads, swiglu = options.count("--num-attention-heads"), options.present("--swiglu")
    ffn = options.whole("--ffn-hidden-size") or (hidden * 8 // 3 // 64 * 64 if swiglu else 4 * hidden)
    learned = options.choice("--position-embedding-type", _POSITIONS) is not False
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
        **_read_experts(options, layers, ffn),
    }
    shape = {key: value for key, value in shape.items() if value} | {
        "traits": _read_traits(options, shape),
        "gated": options.present("--quick-geglu") or swiglu,
        "tied": not options.present("--untie-embeddings-and-output-weights"),
    }
    return Model.parse(shape, at="model")


def read_model(options: Options, given: Given, notes: list[str]) -> Model | None:
    """None where the flags give no shape, and the user does."""
    options.accept("--vocab-size", "--padded-vocab-size")
    if given.model and not (options.has("--num-layers") and options.has("--hidden-size")):
        return None
    vocab = given.vocab or (given.model and given.model.vocab)
    vocab = vocab or options.whole("--vocab-size", flag="--vocab") or options.whole("--padded-vocab-size")
    try:
        model = _read_shape(options, vocab or 1)
    except InputError:
        if given.model:
            return None
        raise
    if vocab:
        return model
    like = preset_called(options.peek("--tokenizer-model") or "") or preset_like(model, any_vocab=True)
    is_gpt2 = options.peek("--tokenizer-type") in (None, "GPT2BPETokenizer") and options.has("--merge-file")
    if not (like or is_gpt2):
        raise InputError(
            "only the tokenizer knows the size of its vocabulary. Pass --vocab, as in --vocab 32000."
        )
    vocab, source = (like.vocab, like.name) if like and not is_gpt2 else (_GPT2_VOCAB, "GPT-2")
    notes.append(f"The vocabulary is taken to be {source}'s, of {vocab:,} tokens. Pass --vocab if it is not.")
    return model.model_copy(update={"vocab": vocab})
