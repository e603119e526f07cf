import shutil
import threading
from types import SimpleNamespace

import pytest
import torch

import aotpress
import toys
from aotpress import SetupError
from aotpress.config import read_config
from aotpress.events import Log, Stop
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


def save(name, folder):
    made = (
        PipelineSource.prepare(read_config(name).model_copy(update={"dtype": "bfloat16"}), LOG)
        .load(toys.DEVICE)
        .model
    )
    made.save_pretrained(folder)
    return made


def pipeline(tmp_path, text, **options):
    (tmp_path / "mine.toml").write_text(f"{text}\n[[examples]]\nprompt = 'a'")
    return aotpress.from_config(tmp_path / "mine.toml", **options)


@pytest.mark.parametrize("name", ["tiny-flux", "tiny-qwen", "tiny-wan", "tiny-fibo2"])
def test_random_weights_are_laid_out_like_a_checkpoint(hub, tmp_path, name):
    made = save(name, tmp_path / "saved")
    hub.upload_folder("me/model", tmp_path / "saved")

    from_configs = pipeline(tmp_path, "model = 'me/model'", random_weights=True)
    assert not any(request.path.endswith(".safetensors") for request in hub.requests)
    real = pipeline(tmp_path, "model = 'https://huggingface.co/me/model/tree/main'")
    for pipe in (made, from_configs):
        assert Structure(pipe.transformer).facts == Structure(real.transformer).facts
    torch.testing.assert_close(real.transformer.state_dict(), made.transformer.state_dict())
    assert all(weight.any() for part in components(made).values() for weight in part.parameters())


def test_components_come_from_other_repos_and_the_scheduler_can_be_another(hub, tmp_path):
    made = save("tiny-flux", tmp_path / "base")
    hub.upload_folder("me/base", tmp_path / "base")
    made.transformer.proj_out.bias.data.fill_(7)
    made.transformer.save_pretrained(tmp_path / "tuned" / "transformer")
    hub.upload_folder("me/tuned", tmp_path / "tuned")

    pipe = pipeline(
        tmp_path,
        """model = 'me/base'
        [components]
        transformer = { model = 'me/tuned' }
        vae = { dtype = 'FP32' }
        scheduler = { class = 'FlowMatchHeunDiscreteScheduler', settings = { shift = 5.0 } }""",
    )
    assert (pipe.transformer.proj_out.bias == 7).all()
    assert (pipe.transformer.dtype, pipe.vae.dtype) == (torch.bfloat16, torch.float32)
    assert (type(pipe.scheduler).__name__, pipe.scheduler.config.shift) == (
        "FlowMatchHeunDiscreteScheduler",
        5,
    )
    assert not any("me/base" in each.path and "transformer/diffusion" in each.path for each in hub.requests)


def test_code_in_a_models_repo_never_runs(tmp_path):
    (tmp_path / "model" / "unet").mkdir(parents=True)
    (tmp_path / "model" / "unet" / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "model" / "model_index.json").write_text(
        '{"_class_name": "DDPMPipeline", "unet": ["theirs", "UNet"]}'
    )
    with pytest.raises(SetupError, match="runs no code from a model's repo"):
        pipeline(tmp_path, "model = './model'")
    assert not (tmp_path / "ran").exists()


def test_a_download_says_how_far_it_is_and_can_be_stopped(hub):
    hub.commit("me/slow", {"first": b"1" * 2_000_000, "second": b"2" * 1_000_000})
    released, said = threading.Event(), []

    def hold(request):
        if (request.method, request.path[-6:]) == ("GET", "second"):
            released.wait(60)

    def listen(event):
        said.append(event.text)
        if event.text == "2 of 3 MB" or len(said) > 30:
            raise Stop

    hub.intercept = hold
    with pytest.raises(Stop):
        Downloader(read_config("tiny-flux"), Log("slow", listen)).fetch("me/slow", None, list)
    released.set()
    assert said[-1] == "2 of 3 MB"
