"""The config.json that `budget` writes, against the model that transformers builds from it."""

import pytest

pytestmark = pytest.mark.peers


@pytest.mark.parametrize(
    "flags",
    ["--chips 1 --days 1", "--chips 512 --days 30", "--chips 1 --days 1 --moe", "--chips 64 --days 9 --moe"],
)
def test_transformers_builds_the_winner_with_the_same_parameters(cli, tmp_path, flags):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    answer = cli("budget", "--hardware", "h100", *flags.split(), "-o", tmp_path, "--json").json
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    assert sum(weight.numel() for weight in model.parameters()) == answer["params"]
