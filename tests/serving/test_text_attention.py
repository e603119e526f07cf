"""cuDNN's attention is off inside an eager text encoder, and as it was outside."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import aotpress
from aotpress.serving import text_attention


def test_the_switch_is_restored_also_after_an_error():
    pipe, seen, is_on = aotpress.from_config("tiny-flux"), [], torch.backends.cuda.cudnn_sdp_enabled
    next(pipe.text_encoder.children()).register_forward_pre_hook(lambda *_: seen.append(is_on()))
    ids = torch.zeros(1, 4, dtype=torch.long, device=pipe.device)
    text_attention.install(pipe)
    pipe.text_encoder(ids)
    with pytest.raises(ValueError, match="Sequence length"):
        pipe.text_encoder(ids.repeat(1, 100))
    assert (seen, is_on()) == ([False, False], True)
    with sdpa_kernel([SDPBackend.MATH]):
        pipe.text_encoder(ids)
        assert not is_on()
    aotpress.unload(pipe)
    pipe.text_encoder(ids)
    assert seen[-1]
