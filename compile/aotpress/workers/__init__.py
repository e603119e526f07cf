"""Builds run in a process of their own, so that a crash costs one config and a cancel frees the GPU."""

from .runner import Runner, call_once

__all__ = ["Runner", "call_once"]
