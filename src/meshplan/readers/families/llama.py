"""Llama, and the families that differ from it in a few options."""

from meshplan.readers.families.common import (
    ATTENTION_BIAS,
    Sizes,
    attention_bias,
    decoder,
    every,
    listed_windows,
    routed,
    when,
    windowed,
)
from meshplan.readers.families.config import Config, Draft, Reader

_LLAMA = Sizes(32, 4096, 11008, 32, None, None, 32000)
_MISTRAL = Sizes(32, 4096, 14336, 32, 8, None, 32000)
_OLMO = _LLAMA._replace(vocab=50304)
_EXPERTS = ("num_experts", "num_local_experts")


def llama(config: Config, sizes: Sizes = _LLAMA, *, tied: bool = False) -> Draft:
    return decoder(config, sizes, *attention_bias(config), *when(config, "mlp_bias", "ffn_bias"), tied=tied)


def llama4(config: Config) -> Draft:
    sizes = Sizes(48, 5120, 16384, 40, 8, 128, 202048)
    draft = decoder(config, sizes, *attention_bias(config), "chunked_window", ffn="intermediate_size_mlp")
    layers, width = draft["layers"], config.count("intermediate_size", 8192)
    mixers = (
        config.letters("layer_types", {"full_attention": "A", "chunked_attention": "W"}, layers)
        or config.letters("no_rope_layers", {0: "A", 1: "W"}, layers, spare=True)
        or every(draft, config.count(("no_rope_layer_interval", "nope_layer_interval"), 4), "A", "W")
    )
    pattern = every(draft, config.count("interleave_moe_layer_step", 1), "E", "D")
    if (listed := config.indices("moe_layers")) is not None:
        pattern = "".join("DE"[index in listed] for index in range(layers))
    experts, top_k = config.count("num_local_experts", 16), config.count("num_experts_per_tok", 1)
    draft = windowed(draft, config.optional("attention_chunk_size", 8192), mixers)
    return routed(draft, experts, top_k, width, width, pattern)


def mistral(config: Config) -> Draft:
    return listed_windows(config, decoder(config, _MISTRAL), config.optional("sliding_window", 4096))


def ministral3(config: Config) -> Draft:
    draft = decoder(config, Sizes(34, 4096, 14336, 32, 8, 128, 131072))
    return windowed(draft, config.optional("sliding_window"))


def _all_experts(config: Config, draft: Draft, experts: int, top_k: int) -> Draft:
    """Experts as wide as `intermediate_size`, in every layer."""
    top_k = config.count("num_experts_per_tok", top_k)
    return routed(draft, config.count(_EXPERTS, experts), top_k, draft["ffn"])


def mixtral(config: Config) -> Draft:
    return _all_experts(config, windowed(decoder(config, _MISTRAL), config.optional("sliding_window")), 8, 2)


def granite_moe(config: Config) -> Draft:
    return _all_experts(config, decoder(config, _LLAMA, *attention_bias(config)), 8, 2)


def gpt_oss(config: Config) -> Draft:
    sizes, bias = Sizes(36, 2880, 2880, 64, 8, 64, 201088), attention_bias(config, default=True)
    draft = decoder(config, sizes, *bias, "sinks", "router_bias", "expert_bias")
    draft = listed_windows(config, draft, config.optional("sliding_window", 128), every(draft, 2, "A", "W"))
    return _all_experts(config, draft, 128, 4)


def olmo(config: Config) -> Draft:
    return decoder(config, _OLMO, *attention_bias(config), "weightless_norms")


def olmo2(config: Config) -> Draft:
    return decoder(config, _OLMO, *attention_bias(config), "full_qk_norm")


def olmo3(config: Config) -> Draft:
    draft = olmo2(config)
    return listed_windows(config, draft, config.optional("sliding_window", 4096), every(draft, 4, "A", "W"))


def olmoe(config: Config) -> Draft:
    sizes = Sizes(16, 2048, 2048, 16, None, None, 50304)
    return _all_experts(config, decoder(config, sizes, *attention_bias(config), "full_qk_norm"), 64, 8)


def phi3(config: Config) -> Draft:
    draft = decoder(config, Sizes(32, 3072, 8192, 32, None, None, 32064))
    return windowed(draft, config.optional("sliding_window"))


def smollm3(config: Config) -> Draft:
    draft = llama(config, Sizes(36, 2048, 11008, 16, 4, None, 128256), tied=True)
    if not config.flag("use_sliding_window"):
        return draft
    usual = config.letters("no_rope_layers", {0: "W", 1: "A"}, draft["layers"], spare=True)
    usual = usual or every(draft, config.count("no_rope_layer_interval", 4), "W", "A")
    return listed_windows(config, draft, config.optional("sliding_window"), usual)


def starcoder2(config: Config) -> Draft:
    biases = when(config, "use_bias", *ATTENTION_BIAS, "ffn_bias", default=True)
    draft = decoder(config, Sizes(30, 3072, 12288, 24, 2, None, 49152), *biases, "norm_bias", tied=True)
    return windowed(draft | {"gated": False}, config.optional("sliding_window"))


def nemotron(config: Config) -> Draft:
    draft = llama(config, Sizes(32, 6144, 24576, 48, None, None, 256000))
    return draft | {"gated": False, "traits": [*draft["traits"], "norm_bias"]}


READERS: dict[str, Reader] = {
    "gpt_oss": gpt_oss,
    "granite": llama,
    "granitemoe": granite_moe,
    "llama": llama,
    "llama4_text": llama4,
    "ministral": mistral,
    "ministral3": ministral3,
    "mistral": mistral,
    "mixtral": mixtral,
    "nemotron": nemotron,
    "olmo": olmo,
    "olmo2": olmo2,
    "olmo3": olmo3,
    "olmoe": olmoe,
    "phi3": phi3,
    "smollm3": smollm3,
    "starcoder2": starcoder2,
}
