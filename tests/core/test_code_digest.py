import pytest
from torch import nn

from aotpress.core.modules.structure import Structure


class Scaled(nn.Module):
    _factor = 2
    offset = 1

    def forward(self, x):
        return x * self._factor


@pytest.mark.parametrize(("name", "counts"), [("_factor", True), ("offset", True), ("_cached_value", False)])
def test_a_private_value_of_a_class_counts_if_its_code_names_it(monkeypatch, name, counts):
    before = Structure(Scaled()).code
    monkeypatch.setattr(Scaled, name, 3, raising=False)
    assert (Structure(Scaled()).code != before) == counts
