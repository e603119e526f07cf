"""From a config to a published package. `workflow` is the place to start reading."""

from ..events import drop_library_noise

drop_library_noise()  # before diffusers is imported
