"""A whole build in the GPU calls that a free ZeroGPU account can get: python calls.py FOLDER CONFIG

The `spaces` worker is real, and the scheduler is the tests' stand-in, with its daily quota left out.
The weights are random, with text encoders of their real size. The caches are in FOLDER.
"""

import json
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from builds import CACHES

from fakes.zerogpu import PREAMBLE, FakeScheduler
from processes import environment

BUILD = """
import sys
from aotpress.building import workers, workflow
from aotpress.config import read_config
from aotpress.store import open_store

workers.register_gpu_functions()
config, store = read_config(sys.argv[1]).at_full_size().randomised(), open_store(sys.argv[2])
(result,) = workflow.run([config], store, print, executor=workers.run_in_worker, account="free")
sys.exit(result.error)
"""


def main(home: str, reference: str) -> None:
    folder = Path(home).absolute()
    with FakeScheduler() as scheduler:
        variables = environment(**scheduler.variables, **{name: folder / name for name in CACHES})
        command = [sys.executable, "-c", PREAMBLE + BUILD, reference, folder / "store"]
        status = subprocess.run(command, env=variables, stdout=sys.stderr).returncode
    calls = [{"quota": each.seconds, "held": each.held and round(each.held, 1)} for each in scheduler.calls]
    print(json.dumps({"config": reference, "status": status, "calls": calls}))


if __name__ == "__main__":
    main(*sys.argv[1:])
