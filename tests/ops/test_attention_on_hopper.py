"""Each of Hopper's attention kernels, at the least size that reaches it."""

import numpy as np
import pytest
from attention_oracle import check
from test_dot_product_attention import check as check_every_option
from test_dot_product_attention import coin

pytestmark = pytest.mark.hopper


@pytest.mark.parametrize(
    ("kernels", "case"),
    [
        ("forward_narrow backward_narrow", {"heads": (2, 1), "window": (70, 0)}),
        ("forward backward_narrow", {"size": 128, "window": (64, 64), "dtype": "float16"}),
        ("forward query_grad key_value_grad", {"size": 256, "heads": (3, 1)}),
        ("forward query_grad key_value_grad", {"size": 264, "heads": (1, 1)}),
        ("forward backward_one_pass", {"keys": 1030, "window": (None, 0), "query_offset": 700}),
    ],
    ids=str,
)
def test_windows(kernels, case, planned):
    check(200, **case)
    assert planned >= {f"sm90/{name}" for name in kernels.split()}


def test_a_mask_a_bias_and_dropout(planned):
    mask = coin(7, (1, 1, 3, 3)).repeat(50, 2).repeat(50, 3)
    options = {"mask": mask, "bias": (2, 150, 150), "dropout_rate": 0.25}
    check_every_option(150, heads=(2, 1), query_seq_lengths=np.array([150, 70]), **options)
    assert planned >= {"sm90/mask_tiles", "sm90/key_value_grad", "sm90/bias_grad"}
