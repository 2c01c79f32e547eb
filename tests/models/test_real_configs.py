"""Real config.json files, against counts taken from transformers and from checkpoints."""

import json
from math import prod

import pytest

from meshplan.catalog.models import model_named, model_source
from meshplan.errors import InputError
from meshplan.readers.models import load_model

ENCODERS = {"bert-base-uncased": "is an encoder,", "t5-11b": "is an encoder-decoder,"}


@pytest.fixture(scope="module")
def index(shared):
    return {entry["name"]: entry for entry in json.loads((shared / "models/index.json").read_text())}


@pytest.fixture(scope="module")
def true_tensors(shared):
    return json.loads((shared / "models/tensors.json").read_text())


def test_all_71_configs_and_their_presets_are_exact(shared, index):
    decoders = {name: entry for name, entry in index.items() if name not in ENCODERS}
    assert len(decoders) == 71
    for name, entry in decoders.items():
        truth = entry.get("derived_count", entry)
        model = load_model(str(shared / "models" / entry["file"]))
        assert model.params == truth["params"], name
        assert model.active_params == (truth["active_params"] or truth["params"]), name
        assert model.tied == entry.get("tied", False), name
        assert model == model_named(name)
        assert model_source(model) == {"hub_id": entry["hf_repo"], "url": entry["source"]}


def test_weights_are_matmuls_where_the_real_ones_are(true_tensors):
    """A right total can hide a weight in the wrong role, which would make the FLOPs wrong."""
    no_matmul = ("bias", "conv", "rel_logits", "embed_", "embeddings", "wte", "wpe", "lm_head")
    for name in true_tensors.keys() - ENCODERS.keys():
        expected = sum(
            prod(shape) * copies
            for tensor, shape, copies in true_tensors[name]
            if len(shape) > 1 and not any(word in tensor for word in no_matmul)
        )
        model = model_named(name)
        tensors = [*(each for block in model.blocks for each in block.tensors), *model.output_tensors[:-1]]
        assert sum(tensor.params for tensor in tensors if tensor.role == "matmul") == expected, name


@pytest.mark.parametrize(
    ("name", "stores_embedding_again"), [("glm-4.5", 1), ("glm-4.5-air", 1), ("glm-5.2", 0)]
)
def test_multi_token_prediction_completes_the_checkpoint(index, name, stores_embedding_again):
    model, entry = model_named(name), index[name]
    router_biases = entry["persistent_buffer_elements"] + model.moe.experts
    copies = stores_embedding_again * 2 * model.vocab * model.hidden
    assert model.params + model.mtp_params + router_biases + copies == entry["checkpoint_params"]


@pytest.mark.parametrize("name", ENCODERS)
def test_encoders_are_refused_with_the_way_forward(shared, name):
    with pytest.raises(InputError, match=f"{ENCODERS[name]}.*inline shape"):
        load_model(str(shared / f"models/configs/{name}.json"))
