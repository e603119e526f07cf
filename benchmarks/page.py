"""How soon the page answers while 50 tabs watch a real build.

    python page.py [LINES_OF_LOG [warm|cold [PACKAGES]]]

With `cold`, the click comes before the server has imported the libraries that builds need. PACKAGES is how
many the store holds before, and one more tab then turns the catalogue's pages.
"""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from gradio_client import Client

from aotpress.format.manifest import FILE, Manifest
from aotpress.ui.web.views import PARTS

TABS = 50
SERVER = """
import sys, time
from aotpress.store import open_store
from aotpress.ui.service import AppService
from aotpress.ui.web.page import Page
from aotpress.building.workers import run_in_worker

def talkative(request, log):
    for number in range(int(sys.argv[2])):
        log.info(f"line {number} of a log that is far too long for anybody to read")
        if number % 100 == 0:
            time.sleep(0.01)
    return run_in_worker(request, log)

service = AppService(open_store(sys.argv[1]), talkative)
if sys.argv[3] == "warm":
    service.preloader.load()
Page(service).launch()
"""


def fill(store: Path, count: int) -> None:
    """With the files of one real package, in families of two precisions, under ten versions of torch."""
    subprocess.run(
        [sys.executable, "-m", "aotpress", "build", "tiny-flux", "--to", store / ".original"], check=True
    )
    (original,) = store.glob(f".original/*/*/{FILE}")
    package, files = (
        Manifest.read(original),
        [each for each in original.parent.iterdir() if each.name != FILE],
    )
    for number in range(count):
        environment = package.environment.model_copy(update={"torch": f"2.{number % 10}.0"})
        name = f"model-{number // 20}{'-fp8' * (number // 10 % 2)}"
        copy = package.model_copy(update={"name": name, "environment": environment})
        (folder := store / copy.folder).mkdir(parents=True)
        (folder / FILE).write_text(copy.model_dump_json())
        for file in files:
            (folder / file.name).symlink_to(file)


def choice(page: int, seen: object) -> list[object]:
    return [{"page": page}, seen]


def measure(url: str) -> dict[str, list[float]]:
    client = httpx.Client(base_url=url, timeout=60, limits=httpx.Limits(max_keepalive_connections=0))
    events = client.get("/config").json()["dependencies"]
    poll, redraw = (
        next(each["id"] for each in events if each["backend_fn"] and on in str(each["targets"]))
        for on in ("tick", "change")
    )
    waits: dict[str, list[float]] = defaultdict(list)
    ended, sizes, began = [], [], time.monotonic()

    def ask(tab: int, event: int, data: list[object], kind: str = "poll") -> list[object]:
        call = {"fn_index": event, "data": data, "session_hash": str(tab)}
        is_late = kind == "poll" and time.monotonic() > began + 5  # all tabs have opened
        reply = client.post("/gradio_api/run/predict", json=call).raise_for_status()
        for each in (kind, *["poll after 5 s"] * is_late):
            waits[each].append(reply.elapsed.total_seconds())
        sizes.append(len(reply.content))
        return reply.json()["data"]

    def tab(number: int) -> None:
        """Makes the requests that a browser makes."""
        time.sleep(number / TABS)
        moment = seen = drawn = None
        is_being_read = False
        while not ended:
            next_tick = time.monotonic() + 1
            _, moment, outline = ask(number, poll, [moment, drawn])
            if isinstance(outline, str) or is_being_read:
                seen, drawn, *parts = ask(number, redraw, choice(1, seen))
                if isinstance(catalogue := parts[PARTS.index("catalogue")], str):
                    is_being_read = "being-read" in catalogue
                if "verdict" in (results := str(parts[PARTS.index("results")])):
                    ended.append("published" if "Speed-up" in results else "failed")
            time.sleep(max(0, next_tick - time.monotonic()))

    with ThreadPoolExecutor(TABS) as pool:
        Client(url, verbose=False).predict(["tiny-flux"], api_name="/start")
        tabs = pool.map(tab, range(TABS))
        for page in itertools.takewhile(lambda _: not ended, itertools.count(2)):
            asked = time.monotonic()
            while "being-read" in str(ask(TABS, redraw, choice(page, None), "catalogue page")):
                time.sleep(1)
            waits["catalogue page, whole"].append(time.monotonic() - asked)
            waits["page load"].append(client.get("/").raise_for_status().elapsed.total_seconds())
            time.sleep(2)
        list(tabs)
    print(f"The build was {ended[0]}. The largest answer had {max(sizes) / 1000:.0f} kB.")
    return waits


def main(lines: str = "0", start: str = "warm", packages: str = "0") -> None:
    with tempfile.TemporaryDirectory() as store:
        if int(packages):
            fill(Path(store), int(packages))
        began = time.monotonic()
        server = subprocess.Popen(
            [sys.executable, "-uc", SERVER, store, lines, start], stdout=subprocess.PIPE, text=True
        )
        try:
            url = next(line.split()[-1] for line in server.stdout if "http://" in line)
            print(f"The app started in {time.monotonic() - began:.1f} s.")
            waits = measure(url)
        finally:
            server.kill()
    for kind, seconds in waits.items():
        cuts = statistics.quantiles(seconds, n=100, method="inclusive")
        print(f"{len(seconds)} x {kind}: 50% {cuts[49]:.3f}, 99% {cuts[98]:.3f}, worst {max(seconds):.3f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
