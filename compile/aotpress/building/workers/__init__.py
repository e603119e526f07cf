"""Builds run in a process of their own, so that a crash costs one config and each gets an empty GPU."""

from .builds import run_in_worker
from .parent import call, call_in_place, register_gpu_functions

__all__ = ["call", "call_in_place", "register_gpu_functions", "run_in_worker"]
