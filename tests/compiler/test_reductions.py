from types import SimpleNamespace

import pytest
from torch._dynamo.source import ConstantSource
from torch._inductor.runtime.hints import ReductionHint
from torch._inductor.sizevars import SizeVarAllocator
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.value_ranges import ValueRanges

from aotpress.compiler.inductor.choices import ReductionChoices


@pytest.mark.parametrize(
    ("example", "greatest", "is_persistent"),
    [
        (128, 128, True),
        (128, 192, True),
        (128, 384, False),
        (1024, 1536, True),
        (3072, 3072, True),
        (64, 5000, False),
    ],
)
def test_a_row_stays_in_registers_unless_its_tiles_would_be_huge(example, greatest, is_persistent):
    env = ShapeEnv()
    width = env.create_symbol(example, ConstantSource("width"), DimDynamic.DYNAMIC)
    env.var_to_range[width] = ValueRanges(2, greatest)
    features = SimpleNamespace(
        reduction_numel=width, get_reduction_hint=lambda: ReductionHint.INNER, scheduler_nodes=list
    )
    with V.set_graph_handler(SimpleNamespace(sizevars=SizeVarAllocator(env))):
        found = ReductionChoices(keeps_wide_rows=True).should_use_persistent_reduction(features, False)
    assert found == is_persistent
