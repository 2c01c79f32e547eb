"""Llama, and the dense families that differ from it in a few options."""

from meshplan.readers.families.config import Config
from meshplan.readers.families.family import Draft, Family, Names, Sizes
from meshplan.readers.families.features import ATTENTION_BIAS, MLP_BIAS, Flag, Window
from meshplan.readers.families.layer_rules import Every, Listed, always

LLAMA = Sizes(32, 4096, 11008, 32, None, None, 32000)
MISTRAL = Sizes(32, 4096, 14336, 32, 8, None, 32000)
EXAONE = Sizes(32, 4096, 16384, 32, 32, None, 102400)
FOURTH_FULL = Window(4096, Every("WA", 4, "sliding_window_pattern"))
ERNIE_BIAS = Flag("use_bias", "qkv_bias", "out_bias", "ffn_bias")
_OLMO = LLAMA._replace(vocab=50304)
_COHERE = Sizes(40, 8192, 22528, 64, None, None, 256000)
_GLM = Sizes(40, 4096, 13696, 32, 2, 128, 151552)
_QKV_BIAS = Flag("attention_bias", "qkv_bias", default=True)
_BIASES = ATTENTION_BIAS, MLP_BIAS
_NO_HEAD_DIM = Names(head_dim=())
_WINDOWS_WITHOUT_ROPE = Listed(
    {0: "W", 1: "A"}, Every("AW", 4, "no_rope_layer_interval"), "no_rope_layers", spare=True
)


def _xielu(config: Config, draft: Draft) -> None:
    if config.get("hidden_act") in (None, "xielu"):
        draft["traits"].append("learned_activation")


FAMILIES = {
    "apertus": Family(
        Sizes(32, 4096, 14336, 32, None, None, 131072), "head_qk_norm", ATTENTION_BIAS, _xielu, gated=False
    ),
    "arcee": Family(Sizes(32, 2560, 18432, 32, None, None, 32000), *_BIASES, gated=False),
    "cohere": Family(_COHERE, "shared_norm", ATTENTION_BIAS, Flag("use_qk_norm", "full_qk_norm"), tied=True),
    "cohere2": Family(_COHERE, "shared_norm", ATTENTION_BIAS, FOURTH_FULL, tied=True),
    "ernie4_5": Family(Sizes(18, 1024, 3072, 16, 2, 128, 103424), ERNIE_BIAS, tied=True),
    "exaone4": Family(EXAONE, "head_qk_norm", FOURTH_FULL),
    "glm": Family(_GLM, _QKV_BIAS),
    "glm4": Family(_GLM, "post_norms", _QKV_BIAS),
    "glm4v_text": Family(_GLM, "post_norms", "qkv_bias", names=_NO_HEAD_DIM),
    "granite": Family(LLAMA, *_BIASES),
    "hunyuan_v1_dense": Family(LLAMA._replace(vocab=290943), "head_qk_norm", ATTENTION_BIAS),
    "internlm3": Family(
        Sizes(48, 4096, 10240, 32, 2, 128, 128512),
        Flag(("qkv_bias", "attention_bias"), "qkv_bias"),
        Flag(("bias", "mlp_bias"), "out_bias", "ffn_bias"),
    ),
    "llama": Family(LLAMA, *_BIASES),
    "ministral": Family(MISTRAL, Window(4096, always("W"))),
    "ministral3": Family(Sizes(34, 4096, 14336, 32, 8, 128, 131072), Window(None)),
    "mistral": Family(MISTRAL, Window(4096, always("W"))),
    "nanochat": Family(
        Sizes(12, 768, 8192, 6, None, None, 50304), "weightless_norms", ATTENTION_BIAS, gated=False
    ),
    "nemotron": Family(Sizes(32, 6144, 24576, 48, None, None, 256000), "norm_bias", *_BIASES, gated=False),
    "olmo": Family(_OLMO, "weightless_norms", ATTENTION_BIAS),
    "olmo2": Family(_OLMO, "full_qk_norm", ATTENTION_BIAS),
    "olmo3": Family(_OLMO, "full_qk_norm", ATTENTION_BIAS, Window(4096, Every("WA", 4))),
    "phi": Family(
        Sizes(24, 2048, 8192, 32, None, None, 51200),
        *("qkv_bias", "out_bias", "ffn_bias", "norm_bias", "head_bias", "shared_norm"),
        Flag("qk_layernorm", "head_qk_norm", "qk_norm_bias"),
        gated=False,
    ),
    "phi3": Family(Sizes(32, 3072, 8192, 32, None, None, 32064), Window(None)),
    "seed_oss": Family(
        Sizes(64, 4096, 27648, 80, 8, 128, 155136),
        _QKV_BIAS,
        MLP_BIAS,
        Flag("attention_out_bias", "out_bias"),
    ),
    "smollm3": Family(
        Sizes(36, 2048, 11008, 16, 4, None, 128256),
        *_BIASES,
        Window(None, _WINDOWS_WITHOUT_ROPE, "use_sliding_window"),
        tied=True,
    ),
    "stablelm": Family(
        Sizes(32, 2560, 6912, 32, 32, None, 50304),
        "norm_bias",
        Flag("use_qkv_bias", "qkv_bias"),
        Flag("qk_layernorm", "full_qk_norm"),
        Flag("use_parallel_residual", "shared_norm"),
        names=_NO_HEAD_DIM,
    ),
    "starcoder2": Family(
        Sizes(30, 3072, 12288, 24, 2, None, 49152),
        "norm_bias",
        Flag("use_bias", "qkv_bias", "out_bias", "ffn_bias", default=True),
        Window(None),
        tied=True,
        gated=False,
    ),
}
