import shutil
from types import SimpleNamespace

import pytest
import torch

import toys
from aotpress import SetupError
from aotpress.config import read_config
from aotpress.events import Log
from aotpress.serving.modules import components
from aotpress.serving.structure import Structure
from aotpress.subjects.checkpoints import Downloader, pipeline_files
from aotpress.subjects.pipeline import PipelineSource

LOG = Log("test", lambda _: None)


def test_only_one_copy_of_the_weights_is_downloaded():
    needed = ["model_index.json", "unet/config.json", "unet/model-00001-of-00002.safetensors"]
    needed += [
        "tokenizer/tokenizer_config.json",
        "tokenizer/spiece.model",
        "old/config.json",
        "old/model.bin",
    ]
    copies = ["all-in-one.safetensors", "unet/model.fp16.safetensors", "unet/model.bin", "grid.jpg"]
    assert sorted(pipeline_files(needed + copies, weights=True)) == sorted(needed)


def test_a_short_disk_evicts_our_earlier_download_and_never_the_users(hub, tmp_path, monkeypatch):
    def fetch(model):
        return Downloader(read_config("tiny-flux"), LOG).fetch(model, None, list).folder

    for model in ("me/users", "me/first", "me/second"):
        hub.commit(model, {"weights": model.encode()})
    users = fetch("me/users")
    (tmp_path / "cache" / "downloads.json").unlink()
    first = fetch("me/first")

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e9 if first.exists() else 9e9))
    assert (fetch("me/second") / "weights").read_bytes() == b"me/second"
    assert (users.exists(), first.exists()) == (True, False)

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e9))
    with pytest.raises(SetupError, match="needs 2 GB of disk, and 1 GB is free"):
        fetch("me/first")
    assert users.exists()


@pytest.mark.parametrize("name", ["tiny-flux"])
def test_random_weights_are_laid_out_like_a_checkpoint(hub, tmp_path, name):
    def load(config):
        return PipelineSource.prepare(config, LOG).load(toys.DEVICE).model

    made = load(read_config(name).model_copy(update={"dtype": "bfloat16"}))
    made.save_pretrained(saved := tmp_path / "saved")
    files = (path for path in saved.rglob("*") if path.is_file())
    hub.commit("me/model", {str(path.relative_to(saved)): path.read_bytes() for path in files})
    (tmp_path / "mine.toml").write_text("model = 'me/model'\n[[examples]]\nprompt = 'a'")
    config = read_config(tmp_path / "mine.toml")

    from_configs = load(config.randomised())
    assert not any(request.path.endswith(".safetensors") for request in hub.requests)
    real = load(config)
    for pipe in (made, from_configs):
        assert Structure(pipe.transformer).facts == Structure(real.transformer).facts
    torch.testing.assert_close(real.transformer.state_dict(), made.transformer.state_dict())
    assert all(weight.any() for part in components(made).values() for weight in part.parameters())
