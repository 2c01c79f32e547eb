"""Models that put a vision or audio tower before a text decoder. The decoder alone is read."""

from meshplan.errors import InputError
from meshplan.readers.families.config import Config

# Each type, and the family of the decoder in its `text_config` where that does not name one.
WRAPPERS = {
    wrapper: decoder
    for decoder, wrappers in {
        "cohere2": "aya_vision cohere2_vision",
        "deepseek_v3": "kimi_k25",
        "exaone4": "exaone4_5",
        "glm4v_text": "glm46v",
        "inkling_text": "inkling_mm_model",
        "kimi_linear": "kimi_k3",
        "lfm2": "lfm2_vl",
        "lfm3": "lfm3_vl",
        "llama": "idefics3 llava llava_next llava_next_video smolvlm video_llava vipllava",
        "mistral": "idefics2 mistral3",
        "qwen2": "internvl llava_onevision",
    }.items()
    for wrapper in wrappers.split()
} | {
    wrapper: f"{wrapper}_text"
    for wrapper in (
        *("gemma3", "gemma4", "gemma4_unified", "glm4v", "glm4v_moe", "inkling2", "llama4", "minimax_m3_vl"),
        *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
        *("qwen4", "qwen4_exp", "qwen4_moe"),
    )
}
# Published with the decoder's keys at the top level.
_FLAT = ("qwen2_vl", "qwen2_5_vl")
# A tied decoder ties the head here even if the outer config says otherwise.
_DECODER_MAY_TIE = (
    *_FLAT,
    "glm4v",
    "glm4v_moe",
    "llava",
    "llava_next_video",
    "llava_onevision",
    "minimax_m3_vl",
)
_DECODER_DECIDES = ("llama4", "inkling_mm_model", "kimi_k3")  # the head is the decoder's own
_TIED = "tie_word_embeddings"


def decoder_config(wrapper: str, config: Config) -> Config:
    if "text_config" not in config:
        if wrapper in _FLAT:
            return config.changed(model_type=None)
        raise InputError(f"text_config is missing from this {wrapper} config. Add the decoder's sizes.")
    text = config.section("text_config")
    if _TIED in config and not (wrapper in _DECODER_DECIDES and _TIED in text):
        text = text.changed(
            **{_TIED: config.flag(_TIED) or (wrapper in _DECODER_MAY_TIE and text.flag(_TIED))}
        )
    if "num_mtp_layers" not in text.values:
        text = text.changed(num_mtp_layers=config.get("mtp_config.num_nextn_predict_layers"))
    return text


def towers(config: Config) -> list[str]:
    """All these types have a vision tower, unless `vision_config` is null. Some also have one for audio."""
    found = [] if config.values.get("vision_config", {}) is None else ["vision"]
    return [*found, "audio"] if "audio_config" in config else found
