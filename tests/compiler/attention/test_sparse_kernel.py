"""Block-sparse attention: its order of tokens, what skipping costs, and that the kernels compute it."""

import pytest
import torch
import torch.nn.functional as F
import triton.language as tl
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import toys
from aotpress.environment import detect
from aotpress.errors import GateError
from aotpress.kernels.attention import forward, reference, select_tiles, sparse_reference
from aotpress.kernels.attention.calls import Attention
from aotpress.kernels.attention.sparsity import MAX_TOKENS, Sparsity
from aotpress.precision.attention import backend
from aotpress.selftest import checks
from attention_calls import error, exact, noise

GRIDS = st.lists(st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(1, 20)), min_size=1, max_size=3)


def picture(rows=24, columns=32, text=0, **sizes):
    """Its neighbours are alike, and attend to each other. The text comes first."""
    call = noise(queries=text + rows * columns, keys=text + rows * columns, **sizes)
    for each in call[1:3]:
        coarse = torch.randn(*each.shape[:2], each.shape[3], 3, 3, device=toys.DEVICE)
        smooth = F.interpolate(coarse.flatten(0, 1), (rows, columns), mode="bilinear").flatten(2).mT
        each[:, :, text:] = 0.3 * each[:, :, text:] + smooth.unflatten(0, each.shape[:2])
    return call._replace(query=call.key + 0.3 * call.query)


def block_m(capability):
    return forward.launch_options(detect().capability or capability)["BLOCK_M"]


@given(grids=GRIDS, text=st.integers(0, 9), text_first=st.booleans())
def test_each_token_has_one_place_and_the_text_comes_last(grids, text, text_first):
    pixels = sum(frames * rows * columns for frames, rows, columns in grids)
    found = Sparsity.of(0.5, grids, text_first, "cpu").arranged(pixels + text)
    assert found.pixels == pixels
    assert sorted(found.order.tolist()) == list(range(pixels + text))
    first = 0 if text_first else pixels
    assert found.order[pixels:].tolist() == list(range(first, first + text))


def test_a_tile_is_a_patch_of_eight_rows():
    for tile in Sparsity.of(0.5, [(2, 16, 32)], False, "cpu").arranged(1024).order.split(reference.TILE):
        assert (len((tile // 32).unique()), len((tile % 32).unique())) == (8, 16)


@pytest.mark.parametrize(
    ("share", "grid"), [(1, (1, 24, 32)), (0.25, (1, 25, 32)), (0.25, (2, MAX_TOKENS // 8, 8))]
)
def test_a_share_of_one_or_a_grid_that_does_not_fit_is_the_dense_kernel(run_kernel, share, grid):
    call = picture(text=5, heads=1)
    assert torch.equal(
        run_kernel(call, 90, Sparsity.of(share, [grid], True, toys.DEVICE)), run_kernel(call, 90)
    )


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    batch=st.integers(1, 2),
    grid=st.sampled_from([(16, 32), (19, 23), (9, 11)]),
    text=st.sampled_from([0, 7, 150]),
    share=st.sampled_from([0, 0.25, 0.6, 0.99]),
    head_dim=st.sampled_from([64, 128]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
    padded=st.sampled_from([None, slice(2, 6), slice(-300, -20)]),
    capability=st.sampled_from([90, 120]),
)
def test_the_kernels_compute_the_reference(
    run_kernel, batch, grid, text, share, head_dim, dtype, padded, capability
):
    call = picture(*grid, text, batch=batch, heads=3 - batch, head_dim=head_dim, dtype=dtype)
    if padded:
        mask = torch.ones(batch, 1, 1, call.key.shape[2], dtype=torch.bool, device=toys.DEVICE)
        mask[-1, ..., padded], call.key[-1, :, padded], call.value[-1, :, padded] = False, 1e4, 1e4
        call = call._replace(attn_mask=mask)
    sparsity = Sparsity.of(share, [(1, *grid)], True, toys.DEVICE)
    expected = sparse_reference.attention(call, sparsity, block_m(capability))
    assert error(run_kernel(call, capability, sparsity), expected) < 0.01


def test_the_self_test_passes_the_kernels_and_notices_a_wrong_choice(run_kernel, monkeypatch):
    monkeypatch.setattr(checks, "_noise", lambda *shape, noise=checks._noise: noise(3, 1, 1, *shape[3:]))
    assert "bound" in checks._sparse_attention(backend("sparse"), detect())
    right = sparse_reference.importance
    monkeypatch.setattr(sparse_reference, "importance", lambda *arguments: -right(*arguments))
    with pytest.raises(GateError):
        checks._sparse_attention(backend("sparse"), detect())


def test_tiles_of_equal_importance_are_counted_right(run_kernel):
    call = noise(heads=1, queries=640, keys=640)
    call.key.zero_()
    visits = forward.visited(
        call, detect().capability or 90, Sparsity.of(0.4, [(1, 8, 80)], False, toys.DEVICE)
    )
    assert (visits.sum(-1) == 2).all()


def test_more_tiles_than_the_narrow_search_takes(run_kernel, monkeypatch):
    rows = 600 if toys.DEVICE == "cuda" else 10
    if rows == 10:
        monkeypatch.setattr(select_tiles, "_MAX_TILES", tl.constexpr(16))
    call, sparsity = picture(rows, 64, heads=1), Sparsity.of(0.25, [(1, rows, 64)], False, toys.DEVICE)
    wanted = sparse_reference.best(sparse_reference.importance(call, sparsity, block_m(90)), sparsity)
    found = forward.visited(call, detect().capability or 90, sparsity)
    assert torch.equal(found.sum(-1), wanted.sum(-1))
    assert (found != wanted).float().mean() < 0.01


def test_patches_and_means_halve_the_error_of_dropping_rows():
    call = picture(32, 64)
    sparsity, wanted = Sparsity.of(0.25, [(1, 32, 64)], False, toys.DEVICE), exact(call)
    rows = Sparsity.of(0.25, [(1, 1, 2048)], False, toys.DEVICE)
    visits = sparse_reference.best(sparse_reference.importance(call, rows, 64), rows)
    mask = visits.repeat_interleave(64, 2).repeat_interleave(reference.TILE, 3)
    dropped = exact(Attention(*call[:3], mask))
    assert error(sparse_reference.attention(call, sparsity, 64), wanted) < error(dropped, wanted) / 2


def test_text_attends_to_all_and_is_attended_to():
    call = picture(16, 32, text=128)
    sparsity = Sparsity.of(0, [(1, 16, 32)], True, toys.DEVICE)
    assert error(sparse_reference.attention(call, sparsity, 64)[:, :, :128], exact(call)[:, :, :128]) < 0.05
    call.key[:, :, :128] += 1
    call = call._replace(query=call.query.sign() + 2)  # so that the text has nearly all the weight
    assert error(sparse_reference.attention(call, sparsity, 64), reference.attention(call)) < 0.05
