"""The portable kernels for wide windows."""

import numpy as np
import pytest
from attention_oracle import check
from harness import crossed

KEY, QUERY = np.arange(1030)[None], np.arange(90)[None] * 11
WHOLE = {"window": (None, None), "query_offset": 0}
CASES = {
    "causal": {"window": (None, 0), "query_offset": 930, "heads": (3, 1)},
    "window": {"batch": 2, "window": (1000, 30), "query_offset": np.array([-50, 1990])},
    "options": {"sinks": True, "return_residual": True, "logits_soft_cap": 3.0, **WHOLE},
    "documents": {"segment_ids": (QUERY // 400, KEY // 400), "heads": (7, 1), **WHOLE},
    "padding": {"segment_ids": (QUERY // 300 % 3 - 1, KEY // 130 % 4 - 1), **WHOLE},
}


@crossed(
    {
        "name": list(CASES),
        "size, value_size, dtype": [
            (64, 64, "bfloat16"), (128, 128, "float16"), (24, 40, "float16"), (72, 8, "bfloat16")
        ],
    }
)  # fmt: skip
def test_one_pass(name, size, value_size, dtype, planned):
    check(
        90, 1030, size=size, value_size=value_size, dtype=dtype, **{"heads": (2, 2)} | CASES[name]
    )
    assert planned >= {"sm80/forward_wide", "sm80/backward_one_pass"}


def test_a_whole_causal_sequence_in_a_packed_array(planned):
    check(1030, heads=(1, 1), size=8, packed=True, window=(None, 0))
    assert planned >= {"sm80/forward_wide", "sm80/backward_one_pass"}


@pytest.mark.parametrize("size", [136, 256])
def test_the_forward_of_larger_heads(size, planned):
    ids = QUERY[:, :70] // 300 - 1, KEY[:, :520] // 200 - 1
    check(70, 520, heads=(1, 1), size=size, segment_ids=ids, **WHOLE)
    assert "sm80/forward_wide" in planned
