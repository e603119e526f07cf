import pytest
from torch import nn

from aotpress.core.modules.structure import Structure


class Scaled(nn.Module):
    _factor = 2

    def forward(self, x):
        return x * self._factor


@pytest.mark.parametrize(
    ("name", "counts"), [("_factor", True), ("_unread", True), ("_a_cached_value", False)]
)
def test_the_values_of_a_class_count_unless_they_are_cached(monkeypatch, name, counts):
    before = Structure(Scaled()).code
    monkeypatch.setattr(Scaled, name, 3, raising=False)
    assert (Structure(Scaled()).code != before) == counts
