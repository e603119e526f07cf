"""This thread's autocast on one kind of device, read and set without entering a context."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Autocast(NamedTuple):
    is_enabled: bool
    dtype: torch.dtype

    @classmethod
    def on(cls, device: str) -> Autocast:
        return cls(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))

    def set_on(self, device: str) -> None:
        torch.set_autocast_enabled(device, self.is_enabled)
        torch.set_autocast_dtype(device, self.dtype)
