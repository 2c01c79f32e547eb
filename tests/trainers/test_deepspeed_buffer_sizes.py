"""ZeRO's buffers are priced at DeepSpeed's default sizes, so other sizes must not pass in silence."""

import json

import pytest
from handoff.launches import GPT, LLAMA, launch

from meshplan.errors import InputError
from meshplan.handoff.check import check_and_fix

SCRIPTS = {
    "trainer": ("deepspeed a.py --deepspeed ds.json --per_device_train_batch_size 1 --bf16", LLAMA),
    "megatron": (f"deepspeed pretrain_gpt.py {GPT} --deepspeed --deepspeed_config ds.json", {}),
}


@pytest.fixture(params=SCRIPTS)
def checked(request):
    script, given = SCRIPTS[request.param]

    def check(stage, **sizes):
        files = {"ds.json": json.dumps({"zero_optimization": {"stage": stage, **sizes}})}
        return check_and_fix(launch(script, files=files, hardware="b200", chips=16, **given))[0]

    return check


@pytest.mark.parametrize(
    ("stage", "key", "size"),
    [
        (2, "reduce_bucket_size", 2e10),
        (1, "allgather_bucket_size", 5_000_000_000),
        (3, "stage3_max_live_parameters", 1e11),
        (3, "max_live_parameters", "1e11"),
        (3, "stage3_param_persistence_threshold", 1e9),
        (3, "sub_group_size", 1e14),
    ],
)
def test_a_much_larger_buffer_leaves_fits_open(checked, stage, key, size):
    check = checked(stage, **{key: size})
    assert check.estimate.memory.verdict == "fits"
    assert [key in option for option in check.undecided_by] == [True]


@pytest.mark.parametrize(
    ("stage", "sizes"),
    [
        (2, {"reduce_bucket_size": 5e8, "allgather_bucket_size": "auto"}),
        (2, {"stage3_max_live_parameters": 1e11, "stage3_param_persistence_threshold": 1e9}),
        (3, {"stage3_max_live_parameters": 1e9, "stage3_param_persistence_threshold": 1e6}),
    ],
)
def test_usual_and_unused_sizes_are_not_reported(checked, stage, sizes):
    check, plain = checked(stage, **sizes), checked(stage)
    assert (check.unmodelled, check.undecided_by, check.notes) == (plain.unmodelled, (), plain.notes)


def test_a_much_smaller_buffer_gets_a_note_and_keeps_the_verdict(checked):
    check = checked(2, reduce_bucket_size=2e8)
    assert not check.undecided_by
    assert any("lowers reduce_bucket_size" in note for note in check.notes)


def test_a_size_that_is_no_number_is_refused(checked):
    with pytest.raises(InputError, match="reduce_bucket_size must be a number"):
        checked(2, reduce_bucket_size="big")
