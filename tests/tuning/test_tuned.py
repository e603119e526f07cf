"""`tiny-flux-tuned`, from its build to the requests of a pipeline that has loaded it."""

import copy
import json
import shutil
import threading
from pathlib import Path
from xml.etree import ElementTree

import diffusers
import numpy as np
import pytest
import torch
from peft import LoraConfig
from playwright.sync_api import expect
from safetensors.torch import save_file

import aotpress
from aotpress.building import workflow
from aotpress.building.tuning.tuner import Tuner
from aotpress.config import read_config
from aotpress.serving.lossy.step_cache import StepCache
from aotpress.store import open_store
from fakes.zerogpu import FakeScheduler
from pages import tab
from processes import app, printed_json, python

LOOSE = Path(__file__).parents[1] / "support/tiny-tuned.toml"
REQUEST = {"prompt": "Gulls", "height": 32, "width": 32, "max_sequence_length": 16, "output_type": "np"}
BLOCKS = 4


def picture(pipe, steps=8, **more):
    return pipe(
        **REQUEST | more, num_inference_steps=steps, generator=torch.Generator().manual_seed(77)
    ).images


def psnr(a, b):
    return -10 * np.log10(np.mean((a - b) ** 2) + 1e-20)


def computed(pipe, report, steps=8, **more):
    """How many steps ran their blocks."""
    before = report.compiled_calls + report.eager_calls
    picture(pipe, steps, **more)
    return (report.compiled_calls + report.eager_calls - before) / BLOCKS


@pytest.fixture
def pipe():
    return aotpress.from_config("tiny-flux")


@pytest.fixture
def load(built):
    return lambda pipe: aotpress.load(pipe, built(LOOSE)[0], name="tiny-tuned")


def test_a_loose_bound_skips_work_and_is_met_on_a_fresh_seed(built, pipe, load):
    manifest, expected = built(LOOSE)[1], picture(pipe)
    report = load(pipe)
    assert 25 <= psnr(picture(pipe), expected) < 60
    assert report.compiled_calls == BLOCKS * (8 - len(manifest.lossy.cached)) <= BLOCKS * 4
    assert str(report).splitlines() == [
        f"aotpress: with tiny-tuned (step cache, untuned), 4 modules are patched, and "
        f"{report.compiled_calls} of {report.compiled_calls} calls ran compiled (100%)."
    ]
    assert manifest.tuning.chosen.held_out.psnr >= 25

    aotpress.unload(pipe)
    assert np.array_equal(picture(pipe), expected)
    assert "progress_bar" not in vars(pipe)


def test_a_tight_bound_gives_eagers_picture(built, pipe, tmp_path):
    (file := tmp_path / "tight.toml").write_text(f"extends = '{LOOSE}'\ngate.psnr = 65")
    store, log = open_store(shutil.copytree(built(LOOSE)[0], tmp_path / "store")), []
    (result,) = workflow.run([read_config(file)], store, log.append)
    assert (result.error, result.manifest.label) == (None, "")
    assert len(result.manifest.tuning.trials) > 1
    assert any("so the package has the exact plan" in each.text for each in log if each.kind == "warning")
    expected, report = picture(pipe), aotpress.load(pipe, str(store), name="tight", strict=True)
    np.testing.assert_allclose(picture(pipe), expected, atol=1e-4)
    assert (report.compiled_calls, report.packages) == (BLOCKS * 8, ["tight (exact, untuned)"])


def test_it_is_loaded_only_by_name(built, pipe):
    report = aotpress.load(pipe, built(LOOSE)[0])
    assert not report.patched
    assert report.reasons == [
        "tiny-tuned is a tuned package, which is loaded only by name. Pass `name='tiny-tuned'`."
    ]


def test_fewer_steps_skip_nothing_and_more_skip_no_larger_share(pipe, load):
    report = load(pipe)
    assert computed(pipe, report, 16) >= 2 * computed(pipe, report) < 16
    assert not report.reasons
    assert computed(pipe, report, 4) == 4
    assert report.reasons == ["tiny-tuned skips no steps: it was tuned for 8 or more."]


def fine_tune(pipe):
    pipe.transformer.single_transformer_blocks[1].attn.to_q.weight.data *= 1.01


def add_lora(pipe):
    pipe.transformer.add_adapter(LoraConfig(r=4, target_modules=["proj_out"], init_lora_weights=False))


def change_the_scheduler(pipe):
    pipe.scheduler = type("Mine", (type(pipe.scheduler),), {}).from_config(pipe.scheduler.config)


@pytest.mark.parametrize("is_loaded_first", [False, True])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (fine_tune, "other weights"),
        (add_lora, "other weights or LoRAs"),
        (change_the_scheduler, "this has Mine"),
    ],
)
def test_on_another_model_it_skips_nothing_and_says_so(pipe, load, change, cause, is_loaded_first):
    report = load(pipe) if is_loaded_first else None
    change(pipe)
    report = report or load(pipe)
    assert computed(pipe, report) == 8
    assert any(each.startswith("tiny-tuned skips no work") and cause in each for each in report.reasons)


def test_a_lora_of_set_loras_stops_the_skipping_until_it_is_cleared(pipe, load, tmp_path):
    shapes = {"A": (4, 16), "B": (32, 4)}
    lora = {f"transformer.x_embedder.lora_{side}.weight": torch.randn(each) for side, each in shapes.items()}
    save_file(lora, file := tmp_path / "lora.safetensors")
    report = load(pipe)
    aotpress.set_loras(pipe, {file: 1})
    assert computed(pipe, report) == 8
    aotpress.set_loras(pipe, {})
    assert computed(pipe, report) < 8


def test_a_denoiser_alone_a_sibling_and_a_copy_skip_nothing(pipe, load):
    expected, report = picture(pipe), load(pipe)
    for other in (diffusers.FluxPipeline(**pipe.components), copy.deepcopy(pipe)):
        np.testing.assert_allclose(picture(other), expected, atol=1e-4)
    aotpress.unload(pipe)
    report = load(pipe.transformer)
    assert computed(pipe, report) == 8
    assert report.reasons[0].endswith("Pass `load` the whole pipeline.")


def test_unloading_the_denoiser_alone_ends_the_skipping(pipe, load):
    expected = picture(pipe)
    load(pipe)
    aotpress.unload(pipe.transformer)
    assert np.array_equal(picture(pipe), expected)


def test_a_plan_that_gives_nan_is_only_a_miss(built, tmp_path, monkeypatch):
    def run(cache, denoise, residual=None, run=StepCache.run):
        return run(cache, denoise, residual if residual is None or not is_tried else residual * torch.nan)

    def score(tuner, *arguments, score=Tuner.score):
        is_tried.append(True)
        return score(tuner, *arguments)

    is_tried, store = [], open_store(shutil.copytree(built(LOOSE)[0], tmp_path / "store"))
    monkeypatch.setattr(StepCache, "run", run)
    monkeypatch.setattr(Tuner, "score", score)
    (file := tmp_path / "nan.toml").write_text(f"extends = '{LOOSE}'")
    (result,) = workflow.run([read_config(file)], store, print)
    assert (result.error, result.manifest.label) == (None, "")
    assert result.manifest.tuning.trials[-1].quality.psnr == 0


def test_nothing_passes_from_a_failed_request_or_to_another_thread(pipe, load):
    sibling = diffusers.FluxPipeline(**pipe.components | {"scheduler": copy.deepcopy(pipe.scheduler)})
    exact, found = picture(pipe, prompt="Other"), []
    load(pipe)
    tuned = picture(pipe)

    def meanwhile(_, step, __, ___):
        if step == 2:
            (
                thread := threading.Thread(target=lambda: found.append(picture(sibling, prompt="Other")))
            ).start()
            thread.join()
        return {}

    with pytest.raises(ZeroDivisionError):
        picture(pipe, prompt="Other", callback_on_step_end=lambda _, step, *__: {"unused": 1 / (3 - step)})
    assert np.array_equal(picture(pipe, callback_on_step_end=meanwhile), tuned)
    np.testing.assert_allclose(found[0], exact, atol=1e-4)


def test_each_pass_of_guidance_has_its_own_residual(pipe, load):
    guided = {"negative_prompt": "Fog", "true_cfg_scale": 4}
    expected, plain, report = picture(pipe, **guided), picture(pipe), load(pipe)
    assert computed(pipe, report, **guided) == 2 * computed(pipe, report) < 16
    assert psnr(picture(pipe, **guided), expected) > psnr(picture(pipe, **guided), plain)


def test_the_programs_own_cache_is_left_alone(pipe, load):
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0))
    report = load(pipe)
    assert computed(pipe, report) == 8
    assert "has enabled a cache of its own" in report.reasons[0]


def test_an_estimate_counts_the_computed_steps(built, pipe, load):
    load(pipe)
    four, eight = (aotpress.estimate(pipe, **REQUEST, num_inference_steps=each) for each in (4, 8))
    assert eight.compiled
    assert eight.seconds / four.seconds == pytest.approx((8 - len(built(LOOSE)[1].lossy.cached)) / 4)


ON_A_SPACE = """
import json, sys
import spaces, aotpress
from concurrent.futures import ThreadPoolExecutor

pipe = aotpress.from_config("tiny-flux", device="cuda")
report = aotpress.load(pipe, sys.argv[1], name="tiny-tuned")
spaces.zero.torch.pack()
with ThreadPoolExecutor() as gradio:
    expected = gradio.submit(lambda: pipe.progress_bar.on_request.expected).result()
print(json.dumps([report.reasons, expected.cached]))
"""


def test_zerogpus_main_process_knows_the_weights_also_once_they_are_packed(built, tmp_path):
    store, manifest = built(LOOSE)
    with FakeScheduler() as scheduler:
        variables = scheduler.variables | {"ZEROGPU_OFFLOAD_DIR": tmp_path}
        assert printed_json(python("-c", ON_A_SPACE, store, **variables)) == [[], list(manifest.lossy.cached)]


def test_the_page_plots_the_plans_and_shows_each_ones_picture(built, visit, tmp_path):
    store, manifest = built(LOOSE)
    shutil.copytree(store, tmp_path / "packages")
    with app(tmp_path) as server:
        tab(page := visit(server.url), "Catalogue")
        expect(page.locator(".package > summary .precision b").first).to_have_text(
            f"{manifest.request_speedup:.2f}x"
        )
        page.locator(".package > summary").first.click()
        expect(page.get_by_text("This package is untuned")).to_be_visible()
        expect(page.locator(".trials svg circle > title")).to_have_count(len(manifest.tuning.trials))
        page.locator(".trials summary", has_text="(published)").click()
        picture = page.get_by_alt_text(manifest.tuning.chosen.label)
        picture.scroll_into_view_if_needed()
        expect(picture).to_have_js_property("naturalWidth", 32)


def test_the_card_plots_each_plan_and_links_its_picture(built):
    store, manifest = built(LOOSE)
    card, trials = (store / "README.md").read_text(), manifest.tuning.trials
    assert "**untuned**" in card
    assert f"| {manifest.tuning.chosen.speedup:.2f}x a request |" in card
    for name in (*(f"samples/{each}" for each in manifest.tuning.pictures), "tuning.svg"):
        assert f"({manifest.folder}/{name})" in card
        assert (store / manifest.folder / name).exists()
    points = ElementTree.parse(store / manifest.folder / "tuning.svg").findall(".//{*}circle/{*}title")
    assert {each.text.partition(":")[0] for each in points} == {each.label for each in trials}


def test_the_benchmark_times_it_with_its_plan(built, call):
    status, out, err = call(
        "bench",
        LOOSE,
        "--contenders",
        "aotpress",
        "--request",
        "--steps",
        8,
        "--to",
        built(LOOSE)[0],
        "--json",
    )
    assert status == 0, err
    assert [(each["precision"], each["error"]) for each in json.loads(out)] == [
        ("float32", None),
        ("step cache", None),
    ]
