"""Launches a Triton kernel with tensor descriptors, which `wrap_triton` cannot trace.

They are made on the host. For those that a kernel makes itself, AOTInductor gives the whole grid the scratch
memory that one program needs.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import triton
from torch._higher_order_ops import triton_kernel_wrap as wrap


def launch(
    kernel: Any,
    grid: tuple[int, int],
    blocks: Mapping[str, Sequence[int]],
    num_warps: int,
    num_stages: int,
    **arguments: Any,
) -> None:
    """The arguments in `blocks` are matrices. Each reaches the kernel as a descriptor of such blocks."""
    wrap.triton_kernel_wrapper_mutation(
        kernel_idx=wrap.kernel_side_table.add_kernel(_configured(kernel, num_warps, num_stages)),
        constant_args_idx=wrap.kernel_side_table.add_constant_args({}),
        grid=[(*grid, 1)],
        tma_descriptor_metadata={name: wrap.create_tma_stable_metadata([*blocks[name]]) for name in blocks},
        kwargs=arguments,
    )


@cache
def _configured(kernel: Any, num_warps: int, num_stages: int) -> Any:
    return triton.autotune([triton.Config({}, num_warps=num_warps, num_stages=num_stages)], key=[])(kernel)
