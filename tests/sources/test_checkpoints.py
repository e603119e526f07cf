import json
import shutil
import threading

import pytest
import torch

import aotpress
import toys
from aotpress import SetupError, sources
from aotpress.config import read_config
from aotpress.core.modules.components import components
from aotpress.core.modules.structure import Structure
from aotpress.events import Log, Stop
from aotpress.sources.downloads.checkpoints import _amount

LOG = Log("test", lambda _: None)


def save(name, folder, **options):
    config = read_config(name).model_copy(update={"dtype": "bfloat16"})
    made = sources.prepare(config, LOG).load(toys.DEVICE).model
    made.save_pretrained(folder, **options)
    return made


def downloaded(hub):
    return {each.path.split("/", 5)[-1] for each in hub.requests if "/resolve/" in each.path}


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
        assert Structure(pipe.transformer).entries == Structure(real.transformer).entries
    torch.testing.assert_close(real.transformer.state_dict(), made.transformer.state_dict())
    assert all(weight.any() for part in components(made).values() for weight in part.parameters())


def test_only_what_the_indexes_name_is_downloaded(hub, tmp_path):
    made = save("tiny-flux", saved := tmp_path / "saved", max_shard_size="40KB")
    needed = {path.relative_to(saved).as_posix() for path in saved.rglob("*.*")}
    assert len([each for each in needed if each.startswith("transformer/") and "-of-" in each]) > 1
    made.transformer.save_pretrained(saved / "transformer_old")
    made.transformer.save_pretrained(saved / "transformer", variant="fp16")
    made.transformer.save_pretrained(tmp_path / "resharded", max_shard_size="15KB")
    for shard in (tmp_path / "resharded").glob("*.safetensors"):
        shutil.copy(shard, saved / "transformer")
    misnamed = ("text_encoder/diffusion_pytorch_model.safetensors", "vae/model.safetensors")  # as LTX-2 has
    for copy in ("all-in-one.safetensors", "vae/diffusion_pytorch_model.bin", "grid.jpg", *misnamed):
        (saved / copy).write_bytes(b"for other tools")
    index = json.loads((saved / "model_index.json").read_text()) | {"transformer_old": ["theirs", "Unknown"]}
    (saved / "model_index.json").write_text(json.dumps(index))
    hub.upload_folder("me/model", saved)

    pipe = pipeline(tmp_path, "model = 'me/model'")
    assert downloaded(hub) == needed
    torch.testing.assert_close(pipe.transformer.state_dict(), made.transformer.state_dict())


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "40KB"}], ids=["whole", "sharded"])
@pytest.mark.parametrize("model", ["me/model", "./saved"])
def test_a_component_that_has_only_a_variant_is_loaded_from_that(hub, tmp_path, model, options):
    made = save("tiny-flux", saved := tmp_path / "saved")
    for name in ("transformer", "text_encoder"):
        shutil.rmtree(saved / name)
        getattr(made, name).save_pretrained(saved / name, variant="fp16", **options)
    hub.upload_folder("me/model", saved)
    for name, part in components(pipeline(tmp_path, f"model = '{model}'")).items():
        torch.testing.assert_close(part.state_dict(), getattr(made, name).state_dict())


def test_a_missing_shard_is_found_before_any_weights_are_downloaded(hub, tmp_path):
    save("tiny-flux", saved := tmp_path / "saved", max_shard_size="40KB")
    next(saved.glob("transformer/*.safetensors")).unlink()
    hub.upload_folder("me/model", saved)
    with pytest.raises(SetupError, match="me/model has no complete set of weights in `transformer`"):
        pipeline(tmp_path, "model = 'me/model'")
    assert not any(each.endswith(".safetensors") for each in downloaded(hub))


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
        '{"_class_name": "StableDiffusionPipeline", "unet": ["theirs", "UNet"]}'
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
    downloader = sources.Downloader(read_config("tiny-flux"), Log("slow", listen))
    downloader.want(downloader.open("me/slow", None), "", ["first", "second"])
    with pytest.raises(Stop):
        downloader.finish()
    released.set()
    assert said[-1] == "2 of 3 MB"


@pytest.mark.parametrize(
    ("done", "size", "shown"), [(73e6, 0, "73 MB"), (0, 2e5, "0 of 1 MB"), (7e7, 9e9, "70 of 9,000 MB")]
)
def test_the_progress_of_a_download_names_no_total_below_what_has_come(done, size, shown):
    assert _amount(done, size) == shown
