"""Every Python that a test starts imports this. With the default threshold, collections take 15% of a run."""

import gc

gc.set_threshold(50_000, 20)
