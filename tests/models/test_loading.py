"""MODEL in each of its forms, and configs that are odd or wrong."""

import json
import re
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import errors
from hypothesis import given, settings
from hypothesis import strategies as st

from meshplan.errors import InputError
from meshplan.readers.families import FAMILIES
from meshplan.readers.models import load_model, model_from_config

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "vocab_size": 10,
}
PARAMS = 2 * (4 * 8 * 8 + 3 * 8 * 16 + 2 * 8) + 2 * 10 * 8 + 8


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/config.json").write_text(json.dumps(CONFIG))
    return tmp_path / "mine"


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """A stand-in for the Hub, which gives or raises `answer`."""
    state = SimpleNamespace(answer=None, cached=None, calls=[])

    def download(*arguments):
        state.calls.append(arguments)
        if isinstance(state.answer, Exception):
            raise state.answer
        return str(state.answer)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda url: None)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: state.cached)
    return state


def hub_error(kind, status=None):
    error = kind.__new__(kind)  # their constructors differ between releases
    error.response = SimpleNamespace(status_code=status)
    return error


def test_a_file_a_folder_and_a_relative_path(folder):
    for model in (load_model(str(folder)), load_model("mine/config.json", base=folder.parent)):
        assert (model.name, model.family, model.params) == ("mine", "llama", PARAMS)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_windows_and_python_save_them(tmp_path, encoding):
    text = json.dumps(CONFIG | {"limit": float("inf"), "note": "é"}, indent=1, ensure_ascii=False)
    (tmp_path / "c.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert load_model(str(tmp_path / "c.json")).params == PARAMS


def test_a_shape_of_our_own_in_a_file(tmp_path):
    (tmp_path / "tiny.yaml").write_text("layers: 2\nhidden: 8\nffn: 16\nheads: 2\nvocab: 10\n")
    model = load_model("tiny.yaml", base=tmp_path)
    assert (model.name, model.params) == ("tiny", PARAMS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("llama3-70b", "Did you mean llama-3-70b?"),
        ("mixtrall-8x7b", "Did you mean mixtral-8x7b"),
        ("missing/config.json", "does not exist"),
        ("./missing/folder", "does not exist"),
        (".", "holds no config.json"),
        (" ", "Give a preset"),
        ("x" * 5000, "Unknown model"),
    ],
)
def test_mistakes_never_reach_the_network(tmp_path, hub, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_model(text, base=tmp_path)
    assert hub.calls == []


@pytest.mark.parametrize("text", ["acme/tiny", "https://huggingface.co/acme/tiny"])
def test_a_hub_id_fetches_the_config_alone(folder, hub, text):
    hub.answer = folder / "config.json"
    model = load_model(text)
    assert (model.name, model.params) == ("acme/tiny", PARAMS)
    assert hub.calls == [("acme/tiny", "config.json")]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (hub_error(errors.GatedRepoError), "is gated.*HF_TOKEN"),
        (hub_error(errors.RepositoryNotFoundError), "Check the spelling"),
        (hub_error(errors.EntryNotFoundError), "has no config.json"),
        (hub_error(errors.LocalEntryNotFoundError), "offline"),
        (hub_error(errors.HfHubHTTPError, 503), "HTTP 503"),
        (ConnectionError(), "offline"),
        (PermissionError(13, "Permission denied", "cache"), "HF_HOME"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_hub_failures_say_why_and_offer_the_presets(hub, error, message):
    hub.answer = error
    with pytest.raises(InputError, match=f"{message}.*lists the presets"):
        load_model("acme/tiny")


def test_offline_the_cache_serves_without_waiting_on_the_download(folder, hub, monkeypatch):
    def offline(url):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", offline)
    hub.cached = str(folder / "config.json")
    assert load_model("acme/tiny").params == PARAMS
    assert hub.calls == []


def test_a_nested_config_takes_its_class_defaults():
    """LLaVA 1.5 states none of the sizes of its Llama-2-7B decoder."""
    config = {"model_type": "llava", "text_config": {"model_type": "llama"}}
    assert model_from_config(config, "llava").params == 6_738_415_616


def test_the_outer_config_may_tie_the_head():
    config = {"model_type": "llava", "tie_word_embeddings": True, "text_config": CONFIG}
    assert model_from_config(config, "tied").params == PARAMS - 80


def test_qwen2_vl_is_published_flat():
    """Qwen2.5-VL-7B's decoder is Qwen2.5-7B."""
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28}
    config = {"model_type": "qwen2_5_vl", "num_hidden_layers": 28, "num_key_value_heads": 4, **sizes}
    assert model_from_config(config | {"vision_config": {"depth": 32}}, "m").params == 7_615_616_512


@pytest.mark.parametrize(
    ("change", "towers"),
    [({}, ("vision",)), ({"vision_config": None}, ()), ({"audio_config": {}}, ("vision", "audio"))],
)
def test_towers_are_left_out_and_named(change, towers):
    model = model_from_config({"model_type": "llava", "text_config": CONFIG} | change, "m")
    assert (model.params, model.towers, len(model.approximations)) == (PARAMS, towers, len(towers))


def test_two_mixers_in_parallel_are_one_part():
    config = CONFIG | {"num_key_value_heads": 2, "mamba_n_heads": 4, "mamba_d_ssm": 16, "mamba_d_state": 5}
    block = model_from_config(config | {"model_type": "falcon_h1"}, "m").blocks[0]
    assert [tensor.name for tensor in block.mixer.tensors if tensor.split == "row"] == ["out", "mamba.out"]
    assert block.mixing_flops(10, causal=False) == 4 * 8 * 10 + 4 * 16 * 5


@pytest.mark.parametrize(
    ("change", "window", "pattern"),
    [
        ({"model_type": "mistral"}, 4096, "WWWW"),
        ({"model_type": "mistral", "sliding_window": None}, None, "AAAA"),
        ({"model_type": "qwen2", "sliding_window": 64, "max_window_layers": 1}, None, "AAAA"),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}, 4096, "AWWW"),
        ({"model_type": "gemma2"}, 4096, "WAWA"),
        ({"model_type": "gemma3_text", "sliding_window_pattern": 3}, 4096, "WWAW"),
        ({"model_type": "llama", "sliding_window": 64}, None, "AAAA"),
    ],
)
def test_windows_follow_the_family(change, window, pattern):
    model = model_from_config(CONFIG | {"num_hidden_layers": 4, "num_key_value_heads": 2} | change, "m")
    assert (model.window, model.mixer_pattern) == (window, pattern)


def test_options_that_only_the_authors_code_honours():
    mpt = {"model_type": "mpt", "d_model": 8, "n_layers": 1, "n_heads": 2, "vocab_size": 10}
    assert model_from_config(mpt | {"expansion_ratio": 2}, "m").params == 80 + 4 * 64 + 2 * 8 * 16 + 3 * 8
    assert model_from_config(mpt | {"attn_config": {"alibi": False}}, "m").positions == 2048
    deepseek = {"model_type": "deepseek_v3", "num_hidden_layers": 8, "hidden_size": 8, "moe_layer_freq": 2}
    assert model_from_config(deepseek, "m").feed_forward_pattern == "DDDDEDED"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba9"}, "'mamba9' is not a family that meshplan knows.*inline shape"),
        ({"model_type": "lama"}, "the nearest is llama"),
        ({"model_type": "new_vl", "text_config": CONFIG}, "'new_vl' is not a family"),
        ({"model_type": "roberta"}, "is an encoder,.*inline shape"),
        ({"model_type": "bart", "is_encoder_decoder": True}, "is an encoder-decoder"),
        ({"model_type": None}, "model_type is missing"),
        ({"model_type": "gemma3"}, "text_config is missing"),
        ({"model_type": "gemma3", "text_config": {"hidden_size": -1}}, "text_config.hidden_size is -1"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": 8.5}, "hidden_size is 8.5. Use a whole number"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers is 1000000000000.*1 to 2,048"),
        ({"tie_word_embeddings": "no"}, "tie_word_embeddings is 'no'. Use true or false"),
        ({"per_layer_config": {"0": {"head_dim": 2}}}, "per_layer_config is"),
        ({"model_type": "olmo3", "layer_types": ["full_attention"]}, "has 1 entries for 2 layers"),
        ({"model_type": "olmo3", "layer_types": ["ful_attention"] * 2}, "Did you mean full_attention"),
        ({"model_type": "mixtral", "num_local_experts": 0}, "num_local_experts is 0"),
        ({"model_type": "hunyuan_v1_moe", "moe_topk": [1, 2]}, "one value for all layers"),
        ({"model_type": "bamba", "mamba_n_heads": 4, "mamba_d_head": 8}, "should together be 16 wide"),
        ({"model_type": "qwen4_moe_text", "ple_layer_ids": [1], "ngram_size": 999}, "the limit is 512"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention is True"),
    ],
)
def test_wrong_configs_are_refused_by_their_own_keys(change, message):
    with pytest.raises(InputError, match=message):
        model_from_config(CONFIG | change, "m")


JUNK = st.recursive(
    st.sampled_from([None, True, 0, 1, 3, -1, 2.5, 10**30, float("inf"), float("nan"), "", "M*", "4"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["0", "alibi"]), inner),
    max_leaves=4,
)
KEYS = """model_type hidden_size num_attention_heads num_key_value_heads head_dim layer_types mlp_layer_types
sliding_window num_experts num_experts_per_tok moe_layer_freq per_layer_config attn_config linear_attn_config
ple_layer_ids ngram_size moe_topk ffn_config mamba_d_head mamba_n_heads block_ffn_dim_multiplier num_layers
hybrid_override_pattern compress_ratios mlp_only_layers first_k_dense_replace num_kv_shared_layers"""


@settings(max_examples=400)
@given(st.sampled_from(sorted(FAMILIES)), st.dictionaries(st.sampled_from(KEYS.split()), JUNK, max_size=2))
def test_a_damaged_config_gives_a_model_or_a_message(family, damage):
    config = CONFIG | {"model_type": family, "num_key_value_heads": 1, "num_attention_heads": 8}
    try:
        outcome = model_from_config(config | damage, "m").flops_per_token(64) > 0
    except InputError as error:
        outcome = "\n" not in str(error)
    assert outcome
