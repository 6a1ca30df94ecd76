import math

import numpy as np
import pytest

from mirgemm import SamplingParams

BAD = {
    "max_tokens": [-1, 1.5, True, "3"],
    "temperature": [-1, math.nan, math.inf, None, 10**400],
    "top_k": [-2, 0.5],
    "top_p": [0, 1.5],
    "min_p": [-0.1, 2],
    "seed": [2**64, "a"],
    "repetition_penalty": [0],
    "presence_penalty": [math.nan],
    "stop": [[""], [3]],
    "stop_token_ids": [[-1], "a"],
    "ignore_eos": ["no"],
    "logprobs": [-1, True],
    "json_schema": ["{", [1]],
    "regex": [3],
    "logits_processors": [[3]],
}


@pytest.mark.parametrize(
    ("name", "value"), [(name, value) for name, values in BAD.items() for value in values], ids=str
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        SamplingParams(**{name: value})


def test_other_spellings_of_one_policy_are_equal():
    assert SamplingParams(stop="end", top_k=np.int64(3), stop_token_ids=None, json_schema={"type": "null"}) == (
        SamplingParams(stop=["end"], top_k=3, json_schema='{"type":"null"}')
    )
