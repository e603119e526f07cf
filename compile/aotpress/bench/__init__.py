"""Times a config's model in eager, with its peers and with aotpress: a step, a request, or a whole Space."""

from .contenders import DEFAULT, NAMES
from .run import BenchmarkResult, bench
from .zerogpu.run import ON_ZEROGPU, bench_on_zerogpu

__all__ = ["DEFAULT", "NAMES", "ON_ZEROGPU", "BenchmarkResult", "bench", "bench_on_zerogpu"]
