"""Well-known Hub ids are presets, offline, and never a preset of another shape."""

import json

import pytest

from meshplan.catalog.models import (
    PRESETS_FILE,
    is_stored_in_4_bits,
    model_named,
    model_source,
    preset_of_hub_id,
)
from meshplan.readers.models import load_model

# The counts of checkpoints that keras-hub 0.32.0 lists with its presets.
COUNTS = {
    "NousResearch/Llama-2-7b-hf": 6_738_415_616,
    "unsloth/llama-3-8b-bnb-4bit": 8_030_261_248,
    "meta-llama/Llama-3.1-8B-Instruct": 8_030_261_248,
    "unsloth/Meta-Llama-3.1-8B-Instruct-unsloth-bnb-4bit": 8_030_261_248,
    "Qwen/Qwen2.5-Math-1.5B": 1_543_714_304,
    "qwen/qwen2.5-3b-instruct": 3_085_938_688,
    "Qwen/Qwen2.5-Coder-32B": 32_763_876_352,
    "Qwen/Qwen3-1.7B": 1_720_574_976,
    "Qwen/Qwen3-4B-Instruct-2507": 4_022_468_096,
    "unsloth/Qwen3-14B": 14_768_307_200,
    "Qwen/Qwen1.5-MoE-A2.7B": 14_315_784_192,
    "google/gemma-2-27b-it": 27_227_128_320,
    "google/gemma-3-270m": 268_098_176,
    # keras-hub cuts the vocabulary of these two from 262,208 rows to 262,144.
    "google/gemma-3-4b-it": 3_880_099_328 + 64 * 2560,
    "google/gemma-3-12b-pt": 11_765_788_416 + 64 * 3840,
    "unsloth/mistral-7b-bnb-4bit": 7_241_732_096,
    "unsloth/mistral-7b-instruct-v0.3-bnb-4bit": 7_248_023_552,
    "mistralai/Magistral-Small-2506": 23_572_403_200,
    "openai-community/gpt2-medium": 354_823_168,
    "openai-community/gpt2-large": 774_030_080,
}


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    monkeypatch.setattr("meshplan.readers.models.download_config", pytest.fail)


@pytest.mark.parametrize(("hub_id", "params"), COUNTS.items())
def test_a_known_id_keeps_its_name_and_has_its_checkpoints_size(hub_id, params):
    model = load_model(f"https://huggingface.co/{hub_id}")
    assert (model.name, model.params, model_source(model)["hub_id"]) == (hub_id, params, hub_id)
    assert model == model_named(hub_id)


@pytest.mark.parametrize(
    "hub_id",
    [
        "mistralai/Mixtral-8x22B-Instruct-v0.1",  # a larger vocabulary than its base
        "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B",  # unlike its base, not tied
        "NousResearch/Hermes-2-Pro-Llama-3-8B",
        "acme/Llama-3.1-8B",
        "unsloth/Llama-3.1-8B-GGUF",
        "unsloth/8B",
        "unsloth",
    ],
)
def test_a_name_that_only_looks_alike_is_no_preset(hub_id):
    assert preset_of_hub_id(hub_id) is None


def test_versions_of_one_name_keep_their_differences():
    first, second, third = (load_model(f"mistralai/Mistral-7B-Instruct-v0.{each}") for each in "123")
    assert (first.window, second.window, second.vocab, third.vocab) == (4096, None, 32000, 32768)


def test_no_repository_name_stands_for_two_presets():
    """Mirrors are found by the name alone."""
    presets = {}
    for name, entry in json.loads(PRESETS_FILE.read_bytes())["models"].items():
        for hub_id in (entry["source"]["hub_id"], *entry.get("same_shape", ())):
            assert presets.setdefault(hub_id.lower().partition("/")[2], name) == name
            assert preset_of_hub_id(hub_id) == name


def test_a_folder_wins_over_an_id_and_an_edited_shape_has_no_source(tmp_path):
    (tmp_path / "Qwen/Qwen3-4B").mkdir(parents=True)
    shape = model_named("Qwen/Qwen3-4B").to_dict() | {"layers": 2}
    (tmp_path / "Qwen/Qwen3-4B/config.json").write_text(json.dumps(shape))
    model = load_model("Qwen/Qwen3-4B", base=tmp_path)
    assert (model.layers, model_source(model)) == (2, None)


def test_four_bit_mirrors_are_told_apart():
    assert is_stored_in_4_bits("unsloth/Qwen3-4B-unsloth-bnb-4bit")
    assert not is_stored_in_4_bits("unsloth/Qwen3-4B")
