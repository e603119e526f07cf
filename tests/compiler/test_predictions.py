"""A denoiser that repeats its first prediction, as in the run that lets the pool start early."""

import inspect

import pytest
import torch
from torch import nn

from aotpress.compiler.capture.predictions import predicting_once


class Denoiser(nn.Linear):
    def __init__(self, width=4):
        super().__init__(4, width)

    def forward(self, x, cache=None):
        if isinstance(cache, list):
            cache[:] = [x]
        return (super().forward(x),)


def test_only_the_first_call_of_a_shape_and_structure_is_computed():
    first, expert, wider = modules = Denoiser(), Denoiser(), Denoiser(8)
    a, b = torch.randn(2, 3, 4)
    with torch.no_grad():
        expected = [first(a), first(a), first(a), first(b[:2]), wider(b)]
        with predicting_once(modules):
            first(a)[0].zero_()  # as guidance may, in place
            first(a)[0].zero_()
            found = [first(a), first(b), expert(b), first(b[:2]), wider(b)]
            assert list(inspect.signature(first.forward).parameters) == ["x", "cache"]
    torch.testing.assert_close(found, expected)
    assert not torch.equal(first(b)[0], first(a)[0])


@pytest.mark.parametrize(
    ("cache", "has_gradients"),
    [(list, False), (lambda: [torch.empty(3, 4)], False), (lambda: print, False), (lambda: None, True)],
    ids=["an empty cache", "a cache of that shape", "an unknown object", "autograd"],
)
def test_a_call_that_may_do_more_than_predict_is_always_computed(cache, has_gradients):
    denoiser, inputs = Denoiser(), torch.randn(2, 3, 4)
    with torch.set_grad_enabled(has_gradients), predicting_once([denoiser]):
        found = [denoiser(each, cache()) for each in inputs]
    torch.testing.assert_close(found, [denoiser(each) for each in inputs])
