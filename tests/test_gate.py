import pytest
import torch
from torch import nn

import aotpress
import toys


class TwoFaced(nn.Module):
    """Traces as something a thousandth away from what it computes eagerly, behind a large residual stream."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(toys.WIDTH))

    def forward(self, x):
        return x + torch.sin(x) * self.weight * (1.001 if torch.compiler.is_compiling() else 1.0)


def test_a_graph_that_computes_something_else_is_refused_and_nothing_is_published(tmp_path):
    model = TwoFaced().to(toys.DEVICE)
    with pytest.raises(aotpress.GateError, match="does not match eager"):
        aotpress.publish(model, [lambda: model(100 * toys.inputs()[0])], name="wrong", to=tmp_path)
    assert list(tmp_path.iterdir()) == []
    assert "forward" not in vars(model)


def test_the_manifest_shows_another_block_and_both_ends_of_the_range(toy_package):
    (graph,) = toy_package[1].graphs
    probes = {check.probe for check in graph.checks}
    assert graph.signature.axes == {"x_dim1": (4, 32)}
    assert {"blocks.2 x_dim1=4 resized", "blocks.2 x_dim1=32 resized", "blocks.0 x_dim1=4 altered"} <= probes
    assert all(check.error <= check.bound < 2e-4 for check in graph.checks)
