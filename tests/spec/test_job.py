import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import job

from meshplan.errors import InputError
from meshplan.estimator.estimate import estimate_job
from meshplan.spec.change import changed
from meshplan.spec.job import Job
from meshplan.spec.quantity import parse_count, parse_quantity
from meshplan.spec.stages import chunk_layers


@pytest.mark.parametrize(
    ("text", "value"),
    [("70B", 70e9), ("15T", 15e12), ("4Mi", 4194304), ("1e22", 1e22), ("16,384", 16384), (" 1.5 k ", 1500)],
)
def test_quantities(text, value):
    assert parse_quantity(text) == value


@pytest.mark.parametrize("text", ["", "1,5", "nan", "1e999", "7 bananas", True, None, "1.5"])
def test_what_is_no_count_is_refused_and_never_rounded(text):
    if text == "1e999":
        with pytest.raises(InputError, match="too large"):
            parse_quantity(text)
    else:
        with pytest.raises(InputError):
            parse_count(text)


def test_omitted_keys_follow_the_rest():
    layout = job("llama-3-70b", chips=64, tp=8, pp=4, vpp=5).layout
    assert (layout.dp, layout.shard, layout.zero, layout.sp, layout.schedule) == (
        2,
        2,
        1,
        True,
        "interleaved",
    )
    assert job(framework="torchtitan").layout.zero == 3
    assert job(pp=2, schedule="zbv").layout.vpp == 2


def test_a_job_survives_its_plain_form():
    original = job("deepseek-v3", chips=256, batch=512, pp=8, vpp=2, ep=32, id=7)
    assert Job.parse(original.to_dict()).to_dict() == original.to_dict()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dp": 4}, "Use dp 8"),
        ({"micro_batch": 3}, "Use one of 1, 2, 4, 8"),
        ({"batch": 60}, "Use a batch of 64"),
        ({"ep": 2}, "no experts"),
        ({"vpp": 2}, "need a pipeline"),
        ({"pp": 2, "vpp": 2, "schedule": "gpipe"}, "Use vpp 1"),
        ({"recompute": "ful"}, "Did you mean full"),
        ({"shard": 3}, "Use one of 1, 2, 4, 8"),
        ({"chips": 0}, "cluster.chips is 0"),
        ({"model": "mixtral-8x7b", "ep": 3}, "Use one of 1, 2, 4, 8"),
    ],
)
def test_a_refusal_names_the_fix(keys, message):
    with pytest.raises(InputError, match=message):
        job(**keys)


def test_a_change_works_out_again_what_followed_from_the_old_value():
    layout = changed(job(), layout={"tp": 4}).layout
    assert (layout.dp, layout.shard, layout.sp) == (2, 2, True)


@given(st.integers(1, 200), st.integers(2, 64), st.integers(0, 2), st.integers(0, 3))
def test_no_layer_is_lost_between_chunks(layers, chunks, first, last):
    counts = chunk_layers(layers, chunks, first, last)
    assert (len(counts), sum(counts)) == (chunks, layers)


@pytest.mark.parametrize("keys", [{"schedule": "zbv"}, {"zero": 0, "shard": 2}])
def test_a_key_without_effect_is_pointed_out(keys):
    assert any("no effect" in note for note in estimate_job(job(**keys)).notes)


def test_names_are_read_in_any_case():
    assert job(precision="FP8", framework=" Megatron ") == job(precision="fp8", framework="megatron")
