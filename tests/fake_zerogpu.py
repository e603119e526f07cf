"""ZeroGPU's scheduler, for the real `spaces` worker to talk to."""

from loopback import Reply, Server, route

# On a machine without a GPU, the worker has no device to start and nothing to move to it.
PREAMBLE = """
import os, spaces
if not os.path.exists("/dev/nvidiactl"):
    spaces.zero.torch.init = spaces.zero.torch.move = lambda *args, **kwargs: None
"""


class FakeScheduler(Server):
    @property
    def variables(self):
        return {"SPACES_ZERO_GPU": "true", "SPACES_ZERO_DEVICE_API_URL": self.url}

    def asked(self, path):
        return [request for request in self.requests if request.path == path]

    @route("POST", "/schedule")
    def schedule(self, request):
        return Reply(body={"idle": True, "nvidiaIndex": 0, "nvidiaUUID": "0", "allowToken": "allowed"})

    @route("POST", "/(?:allow|release|startup-report)")
    def accept(self, request):
        return Reply()
