"""Models with random weights."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from aotpress.sources.random_weights import random_module


def test_two_threads_that_make_models_leave_torch_as_it_was():
    """If they could overlap, the second would end last, and put back what the first had switched on."""
    first_began, second_began, first_ended = (threading.Event() for _ in range(3))

    def construct(began, until):
        began.set()
        until.wait(0.5)
        return nn.Linear(2, 2)

    def second():
        first_began.wait()
        return random_module(lambda: construct(second_began, first_ended), torch.float16, "meta")

    with ThreadPoolExecutor() as pool:
        other = pool.submit(second)
        random_module(lambda: construct(first_began, second_began), torch.bfloat16, "meta")
        first_ended.set()
        other.result()
    weight = nn.Linear(2, 2).weight
    assert (weight.dtype, weight.is_meta) == (torch.float32, False)
