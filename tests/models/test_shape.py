"""The inline shape: its defaults, its stored form and its refusals."""

import json
import re
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshplan.catalog.models import model_named, model_names
from meshplan.errors import InputError
from meshplan.formatting import plain
from meshplan.readers.families import ALIASES, FAMILIES, WRAPPERS
from meshplan.spec.model import Model
from meshplan.spec.patterns import repeated, shortest_unit, spread_windows
from meshplan.spec.shapes import Trait

DENSE = {"layers": 6, "hidden": 64, "ffn": 128, "heads": 8, "vocab": 100}
MOE = {"experts": 4, "top_k": 2, "expert_ffn": 32}
MLA = {"kv_rank": 16, "nope_dim": 8, "rope_dim": 4, "v_dim": 12}
MAMBA = {"heads": 8, "head_dim": 8, "state": 16}


def without(shape, key):
    return {name: value for name, value in shape.items() if name != key}


def test_omitted_keys_follow_from_the_others():
    assert Model.parse(DENSE) == Model.parse(DENSE | {"kv_heads": 8, "head_dim": 8})
    assert Model.parse(DENSE | {"mla": MLA}).head_dim == 12
    assert Model.parse(DENSE | {"window": 16}).window_layers == 6
    assert Model.parse(DENSE | {"window": 16, "mixers": "WWA"}).window_layers == 4
    assert Model.parse(without(DENSE, "ffn") | {"moe": MOE}).ffn == 32
    assert Model.parse(DENSE | {"moe": MOE, "feed_forwards": "DE"}).moe.dense_layers == 3


def test_the_flat_keys_place_windows_evenly_and_dense_layers_first():
    model = Model.parse(DENSE | {"window": 16, "window_layers": 4, "moe": MOE | {"dense_layers": 2}})
    assert [block.mixer.window for block in model.blocks] == [16, 16, None, 16, 16, None]
    assert [bool(block.feed_forward.routing) for block in model.blocks] == [False] * 2 + [True] * 4


def test_the_stored_form_is_compact():
    assert Model.parse(DENSE).to_dict() == DENSE | {
        "name": "model",
        "kv_heads": 8,
        "head_dim": 8,
        "gated": True,
        "tied": False,
    }


@pytest.mark.parametrize(
    "model",
    [*map(model_named, model_names()), Model.parse(DENSE | {"window": 4, "window_layers": 0})],
    ids=lambda model: model.name,
)
def test_round_trip(model):
    again = Model.parse(json.loads(json.dumps(plain(model))))
    assert again == model
    assert hash(again) == hash(model)


def test_the_order_of_traits_is_no_difference():
    one, other = (
        Model.parse(DENSE | {"traits": names}) for names in (["sinks", "out_bias"], ["out_bias", "sinks"])
    )
    assert one == other


def test_a_changed_copy_is_counted_afresh():
    model = model_named("llama-3-8b")
    assert model.params - model.model_copy(update={"layers": 31}).params == 218_112_000


def test_every_published_shape_is_read_and_written_unchanged(shared):
    for file in ("published.jsonl", "ultrascale_sweep.jsonl"):
        for line in (shared / "runs" / file).read_text().splitlines():
            shape = json.loads(line)["model"]
            assert Model.parse(shape).to_dict() == shape


@given(st.text("AWL", min_size=1, max_size=40))
def test_the_shortest_unit_gives_the_pattern_back(pattern):
    assert repeated(shortest_unit(pattern), len(pattern)) == pattern


@given(st.integers(1, 200), st.data())
def test_spread_windows_keeps_the_count(layers, data):
    windows = data.draw(st.integers(0, layers))
    pattern = spread_windows(layers, windows)
    assert (len(pattern), pattern.count("W")) == (layers, windows)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hiden": 3}, "Unknown key hiden. Did you mean hidden"),
        ({"traits": ["qkv_bais"]}, "Did you mean qkv_bias"),
        ({"layers": 10**9}, "layers is 1000000000, but it should be less than or equal to 2048"),
        ({"layers": 2.5}, "2.5 is not a whole number"),
        ({"hidden": True}, "True is not a number"),
        ({"heads": 0}, "heads is 0"),
        ({"heads": 7}, "head_dim is missing, and 7 heads do not divide hidden 64"),
        ({"kv_heads": 3}, "kv_heads is 3, which does not divide the 8 heads. Use one of 1, 2, 4, 8."),
        ({"window_layers": 2}, "window is missing"),
        ({"window": 8, "window_layers": 7}, "window_layers is 7, but layers is 6"),
        ({"window": 8, "window_layers": 1, "mixers": "WA"}, "mixers gives 3 layers a window"),
        ({"moe": MOE | {"top_k": 5}}, "moe.top_k is 5, but there are 4 experts"),
        ({"moe": MOE | {"experts": 10**6}}, "moe.experts is 1000000"),
        ({"moe": MOE | {"dense_layers": 6}}, "none of the 6 layers has experts"),
        ({"moe": MOE | {"dense_layers": 1}, "feed_forwards": "DE"}, "has 3 layers without experts"),
        ({"moe": MOE, "traits": ["latent_norm"]}, "moe.latent is missing"),
        ({"feed_forwards": "E"}, "moe is missing"),
        ({"mixers": "AX"}, "Write one letter for each layer: A (full attention)"),
        ({"mixers": ""}, "Write one letter for each layer"),
        ({"mixers": "A" * 7}, "7 letters for 6 layers"),
        ({"mixers": "AM"}, "mixers has M (Mamba-2), but mamba is missing"),
        ({"mixers": "H", "window": 8}, "compressed is missing"),
        ({"mixers": "A-", "feed_forwards": "D-"}, "both have - for one layer"),
        ({"mamba": MAMBA}, "mamba is given, but no layer uses it"),
        ({"traits": ["router_bias"]}, "router_bias needs moe"),
        ({"mla": MLA, "traits": ["head_qk_norm"]}, "mla cannot be combined with head_qk_norm"),
    ],
)
def test_refusals_name_the_field_and_the_fix(change, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Model.parse(DENSE | change)


def test_ffn_is_needed_where_a_layer_is_dense():
    with pytest.raises(InputError, match="ffn is missing"):
        Model.parse(without(DENSE, "ffn") | {"moe": MOE | {"dense_layers": 1}})


def test_the_manual_has_every_key_trait_and_family():
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
    names = [*Model.model_fields, *get_args(Trait), *FAMILIES, *ALIASES, *WRAPPERS]
    assert [name for name in names if f"`{name}`" not in manual] == []
