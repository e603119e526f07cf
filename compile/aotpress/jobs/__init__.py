"""Builds on Hugging Face Jobs: configs x torch versions x hardware flavors."""

from .batch import Batch, require_repo
from .follower import Outcome
from .labels import active, package_of, token_owner, visible
from .matrix import DEFAULT_FLAVOR, FLAVORS, TORCH, Job, greatest_cost, greatest_dollars, plan
from .prices import NO_PRICE_LIST, current_prices, with_prices

__all__ = [
    "DEFAULT_FLAVOR",
    "FLAVORS",
    "NO_PRICE_LIST",
    "TORCH",
    "Batch",
    "Job",
    "Outcome",
    "active",
    "current_prices",
    "greatest_cost",
    "greatest_dollars",
    "package_of",
    "plan",
    "require_repo",
    "token_owner",
    "visible",
    "with_prices",
]
