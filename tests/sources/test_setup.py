"""A model that its author's Python makes, with a processor that calls a custom operation."""

import json

import pytest

import aotpress
from aotpress.config import parse_config, portable_files, read_config
from fakes.jobs import really
from processes import cli, printed_json, python

CONFIG = """
setup = "code/model.py:make"
downloads = [{ model = "me/gains", files = ["*.json"] }]
requirements = ["packaging"]
lora = false
examples = [{ hidden_states = { noise = [1, 4, 16] } }, { hidden_states = { noise = [1, 12, 16] } }]
"""
MODEL = """
import json
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download

from mine.attention import Attention


def make():
    torch.manual_seed(0)
    return Attention(**json.loads(Path(hf_hub_download("me/gains", "gain.json")).read_text()))
"""
ATTENTION = """
import torch

from . import operations


class Processor:
    def __call__(self, attention, x):
        return attention.to_out(torch.ops.mine.attend(attention.to_q(x), x)) * attention.gain


class Attention(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.to_q, self.to_out = torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)
        self.gain, self.processor = gain, Processor()

    def forward(self, hidden_states):
        return self.processor(self, hidden_states)
"""
OPERATIONS = """
import torch


@torch.library.custom_op("mine::attend", mutates_args=())
def attend(q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    return (q @ k.mT).softmax(-1) @ k


attend.register_fake(lambda q, k: torch.empty_like(q))
"""
SPACE = """
import json, sys, torch, aotpress
sys.path.insert(0, sys.argv[1])
source = open(sys.argv[1] + "/mine/attention.py").read()
exec(source.replace("from . import operations", ""))
model, x = Attention(2).eval(), torch.randn(1, 7, 16)
with torch.no_grad():
    without = aotpress.load(model, "me/aoti").reasons
    import mine.operations
    expected, report = model(x), aotpress.load(model, "me/aoti", strict=True)
    torch.testing.assert_close(model(x), expected)
print(json.dumps([without, report.compiled_calls]))
"""


@pytest.fixture
def config(hub, tmp_path):
    hub.commit("me/gains", {"gain.json": b'{"gain": 2}', "unwanted.safetensors": b""})
    (package := tmp_path / "code" / "mine").mkdir(parents=True)
    (package / "attention.py").write_text(ATTENTION)
    (package / "operations.py").write_text(OPERATIONS)
    (package.parent / "model.py").write_text(MODEL)
    (package.parent / "unused.py").write_text("")
    (file := tmp_path / "own.toml").write_text(CONFIG)
    return file


def test_it_builds_is_skipped_goes_stale_and_builds_again_as_a_job(config, hub, call, tmp_path):
    def status(*command):
        (row,) = json.loads(call(*command, config, "--to", "me/aoti", "--json")[1])
        return row["status"], row.get("error") or row.get("reason")

    assert printed_json(cli("build", config, "--to", "me/aoti", "--json"))[0]["status"] == "published"
    files = {path.split("/", 2)[-1]: data for path, data in hub.files("me/aoti").items()}
    assert json.loads(files["manifest.json"])["graphs"][0]["custom_operations"] == ["mine::attend"]
    assert files["rebuild/mine/operations.py"] == OPERATIONS.encode()
    assert not any("unwanted" in each.path for each in hub.requests)
    assert status("build") == ("skipped", None)

    (operations := tmp_path / "code/mine/operations.py").write_text(OPERATIONS, newline="\r\n")
    assert status("list") == ("published", None)
    operations.write_text(OPERATIONS.replace("softmax(-1)", "tanh()"))
    assert status("list") == ("stale", "the config or its `setup` has changed")

    (container := tmp_path / "container").mkdir()
    hub.work = lambda job: really(job, container)
    assert status("jobs", "--flavor", "cpu-upgrade") == ("published", None)
    assert "--with=packaging" in hub.jobs[0].spec["command"]
    assert status("jobs", "--flavor", "cpu-upgrade") == ("skipped", None)

    (reason,), compiled_calls = printed_json(python("-c", SPACE, tmp_path / "code"))
    assert "calls the custom operation `mine::attend`, which is not registered" in reason
    assert compiled_calls == 1


def test_the_same_text_is_refused_from_a_page_or_a_store():
    with pytest.raises(aotpress.ConfigError, match="`setup` runs code"):
        parse_config(CONFIG, "own")


def test_a_config_in_another_folder_inherits_the_files_and_a_copy_has_the_same_hash(config, tmp_path):
    (child := tmp_path / "elsewhere" / "own.toml").parent.mkdir()
    child.write_text("extends = '../own.toml'")
    files = portable_files(read_config(child))
    assert files.keys() == {"own.toml", "model.py", "mine/attention.py", "mine/operations.py"}
    for name, content in files.items():
        (file := tmp_path / "copy" / name).parent.mkdir(exist_ok=True, parents=True)
        file.write_bytes(content)
    assert read_config(tmp_path / "copy/own.toml").build_key() == read_config(config).build_key()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def mkae(): pass", "has no function `make`. Did you mean `mkae`"),
        ("def make(): return 1", "returns an object of class int. Return a pipeline"),
        ("def make():\n    1 / 0", "ZeroDivisionError.*at model.py:2: `1 / 0`"),
        ("import no_such_library", "needs no_such_library, at model.py:1.*`requirements`"),
        ("def make(:", "is not valid Python"),
        ("import torch\ndef make(): return torch.nn.ReLU()", "does not fit ReLU.*It takes: input"),
        ("def make(): __import__('unused')", "loads unused.py without an `import` statement"),
    ],
)
def test_a_mistake_in_the_code_is_named(config, monkeypatch, code, message):
    monkeypatch.syspath_prepend(config.parent)  # so that the path is put back
    (config.parent / "code" / "model.py").write_text(code)
    with pytest.raises(aotpress.Error, match=message):
        aotpress.from_config(config)
