"""Every Python that a test starts imports this."""

import gc

import fork_server

gc.set_threshold(50_000, 20)  # with the default, collections take 15% of a run
fork_server.hand_over()
