"""The Hub's price list for Jobs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from huggingface_hub import HfApi

from ..errors import StoreError
from ..hub import requests
from .matrix import Job

NO_PRICE_LIST = "The Hub's price list was not read, so the prices are those that aotpress was released with."
_PER_HOUR = {"second": 3600, "minute": 60, "hour": 1}


def current_prices() -> dict[str, float] | None:
    """In dollars an hour, by flavor. A price is only shown, so a list that cannot be read stops no Job."""
    try:
        with requests.on_rate_limit(None):
            offers = requests.call("read the price list", HfApi(library_name="aotpress").list_jobs_hardware)
    except StoreError:
        return None
    known = (each for each in offers if each.unit_label in _PER_HOUR)
    return {each.name: each.unit_cost_usd * _PER_HOUR[each.unit_label] for each in known}


def with_prices(jobs: Sequence[Job], prices: Mapping[str, float] | None) -> list[Job]:
    return [
        replace(job, dollars_per_hour=(prices or {}).get(job.flavor, job.dollars_per_hour)) for job in jobs
    ]
