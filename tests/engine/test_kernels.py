import pytest
import torch

from meshplan.engine import kernels

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("window", [0, 128])
def test_the_gpus_attention_path_makes_no_mask_that_grows_with_the_square(window, monkeypatch):
    tokens, mask_bytes = 2**14, []

    def record(query, *_, attn_mask, **__):
        mask_bytes.append(attn_mask.untyped_storage().nbytes())
        return query

    monkeypatch.setattr(kernels, "scaled_dot_product_attention", record)
    heads = torch.zeros(1, 1, tokens, 2)
    assert kernels.attend_in_runs(heads, heads, heads, [0], window).shape == heads.shape
    assert sum(mask_bytes) < tokens**2 / 10


def test_a_window_is_the_same_across_pieces(monkeypatch):
    monkeypatch.setattr(kernels, "_WINDOW_PIECE", 3)
    torch.manual_seed(0)
    arguments = torch.randn(2, 4, 16, 8), *torch.randn(2, 2, 2, 32, 8), [0, 24], 5
    torch.testing.assert_close(kernels.attend_in_runs(*arguments), kernels.attend(*arguments))
