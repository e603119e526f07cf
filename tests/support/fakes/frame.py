"""A Space's page on the Hub: a frame around the app, and the handshake that gives it the visitor's token."""

import json
import tempfile
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

from processes import CHROMIUM

_HUB = "https://huggingface.co"
_PAGE = """
<body style="margin: 0"><iframe src="ADDRESS" style="border: 0; width: 100%; height: 100vh"></iframe>
<script>
addEventListener("message", async event => {
    if (event.origin !== "ADDRESS") return;
    if (event.data === "supports-zerogpu-headers") event.source.postMessage(event.data, event.origin);
    if (event.data === "zerogpu-headers") event.ports[0].postMessage({"X-IP-Token": await visitorsToken()});
});
</script>
"""


class FakeFrame(ExitStack):
    """Around the app at `url`. Each visitor has their own Chromium, which reaches only loopback."""

    def __init__(self, browser, space, url):
        super().__init__()
        self._chromium, self._host = browser.browser_type, f"{space.replace('/', '-')}.hf.space"
        self.hub_address = f"{_HUB}/spaces/{space}"
        self.bare_address = f"http://{self._host}:{urlsplit(url).port}"

    def visit(self, token, third_party_cookies=True):
        """The Hub gives this visitor what `token` returns. Returns their tab, and the app in it."""
        profile = Path(self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        (profile / "Default").mkdir()
        preferences = {"profile": {"cookie_controls_mode": int(not third_party_cookies)}}
        (profile / "Default" / "Preferences").write_text(json.dumps(preferences))
        flags = [
            f"--host-resolver-rules=MAP {self._host} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--no-proxy-server",
            "--allow-running-insecure-content",
            f"--unsafely-treat-insecure-origin-as-secure={self.bare_address}",
            "--disable-features=LocalNetworkAccessChecks",
        ]
        program = CHROMIUM or self._chromium.executable_path
        context = self._chromium.launch_persistent_context(profile, executable_path=program, args=flags)
        self.callback(context.close)
        context.expose_function("visitorsToken", token)
        html = _PAGE.replace("ADDRESS", self.bare_address)
        context.route(self.hub_address, lambda route: route.fulfill(body=html, content_type="text/html"))
        tab = context.new_page()
        tab.goto(self.hub_address)
        app = tab.frame_locator("iframe")
        app.locator("#models input").first.wait_for(timeout=120_000)
        return tab, app
