"""A whole build as on ZeroGPU, with its GPU seconds by stage: python zerogpu.py FOLDER [NAME|FILE.toml]

The app and the `spaces` worker are real, and the Hub and the scheduler are the tests' stand-ins. The model is
a checkpoint of full size with random values, which is written to FOLDER and read back with a cold page cache.
The self-test runs first. Last, the example Space loads the package and makes a picture.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from gradio_client import Client

from aotpress.config import Config, read_config, shipped
from fakes.hub import WRITER, FakeHub
from fakes.zerogpu import PREAMBLE, FakeScheduler
from processes import TESTS, app, environment

SAVE = """
import sys
from aotpress import config, environment, events, sources
full = config.read_config(sys.argv[1]).at_full_size()
source = sources.prepare(full.randomised(), events.Log(full.name, print))
source.load(environment.detect().device).model.save_pretrained(sys.argv[2])
"""


def save_checkpoint(reference: str, config: Config, hub: FakeHub, cache: Path) -> Path:
    """Into the Hub's cache, as if it had been downloaded."""
    commit = hub.commit(str(config.model), files := {})
    folder = cache / f"models--{str(config.model).replace('/', '--')}" / "snapshots" / commit
    subprocess.run([sys.executable, "-c", SAVE, reference, folder], env=environment(), check=True)
    sizes = {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*.*")}
    files |= dict.fromkeys(sizes, b"")
    hub.sizes |= {(config.model, path): size for path, size in sizes.items()}
    for path in sizes:
        with (folder / path).open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    print(f"The checkpoint has {sum(sizes.values()) / 1e9:.1f} GB.")
    return folder


def ask(url: str, scheduler: FakeScheduler, endpoint: str, *values: object, **named: object) -> Any:
    headers = {"X-IP-Token": scheduler.token("free")}
    client = Client(url, headers=headers, oauth_token=WRITER, verbose=False)
    return client.predict(*values, **named, api_name=endpoint)


def run(url: str, scheduler: FakeScheduler, endpoint: str, *values: object) -> None:
    state = ask(url, scheduler, endpoint, *values)
    while state["state"] == "running":
        time.sleep(3)
        state = ask(url, scheduler, "/state")
    (item,) = state["run"]
    print(*state["log"], item["report"] or "", f"{item['name']}: {item['status']}", sep="\n")
    for call in scheduler.calls:
        print(
            f"It asked for {call.seconds} s of quota ({call.answer}), and held the GPU for {call.held} s.\n"
        )
    scheduler.calls.clear()


def main(home: str, reference: str = "flux-dev") -> None:
    config, folder = read_config(reference), Path(home).absolute()
    with FakeHub() as hub, FakeScheduler() as scheduler:
        checkpoint = save_checkpoint(reference, config, hub, folder / "hub")
        variables = scheduler.variables | {
            **{"HF_ENDPOINT": hub.url, "HF_TOKEN": WRITER, "HF_HUB_DISABLE_XET": 1},
            **{"HF_HUB_CACHE": folder / "hub", "AOTPRESS_CACHE": folder / "cache"},
            "TORCHINDUCTOR_CACHE_DIR": folder / "inductor",
            "AOTI_DATASET_REPO": "me/aoti",
        }
        with app(folder, PREAMBLE, SPACE_ID="me/press", **variables) as server:
            if reference not in shipped():
                ask(server.url, scheduler, "/add_model", toml=config.text, name=config.name)
            run(server.url, scheduler, "/self_test")
            run(server.url, scheduler, "/start", [config.name])

        example = TESTS.parent / "examples" / "space" / "app.py"
        with app(folder, PREAMBLE, example, MODEL=checkpoint, **variables) as server:
            size = config.examples[0]["height"]
            print("The example Space made", ask(server.url, scheduler, "/generate", "A heron", size)[1])


if __name__ == "__main__":
    main(*sys.argv[1:])
