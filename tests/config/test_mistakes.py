"""A mistake in a config is named by its key, with what to write, before anything is built."""

import copy
import re

import pytest
import tomli_w
import tomllib
from hypothesis import given, settings
from hypothesis import strategies as st

from aotpress.building.checks.review import review
from aotpress.config import model_files, parse_config, read_config
from aotpress.errors import ConfigError, Error
from aotpress.events import Log
from fakes import real_models

FLUX = "extends = 'tiny-flux'\n"
TABLES = {name: tomllib.loads(path.read_text()) for name, path in model_files().items()}


def check(text, name="mine"):
    """As the page does. A config with a model is only parsed, since the rest takes its repo."""
    if not (config := parse_config(text, name)).model:
        review(config, Log(name, print))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("extend = 'tiny-flux'", "Did you mean `extends`?"),
        (FLUX + "targets = 'x'", 'Write targets = ["x"]'),
        (FLUX + "[examples]\nprompt = 'a'", "Write [[examples]]"),
        (FLUX + "lora = False", "true and false in small letters"),
        (FLUX + "[gpu]\ndtype = 'bf16'", "`dtype`. It belongs at the top"),
        (FLUX + "[random.transformer]\nnum_layer = 1", "no `num_layer`. Did you mean `num_layers`?"),
        (FLUX + "[random.tranformer]\nnum_layers = 1", "no `tranformer`. Did you mean `transformer`?"),
        (FLUX + "components.transformer.class = 'AutoencoderKL'", "`components.transformer.class` is Auto"),
        (FLUX + "components.scheduler.settings.shfit = 1", "no `shfit`. Did you mean `shift`?"),
        (FLUX + "axes.batch.dims = ['hiden_states[0]']", "`hiden_states`. Did you mean `hidden_states`?"),
        (FLUX + "[[examples]]\nprompt = 'a'\nnum_inference_steps = -4", "is -4. Write 1 or more"),
    ],
)
def test_a_mistake_gets_what_to_write(text, words):
    with pytest.raises(ConfigError, match=re.escape(words)):
        check(text)


def test_a_name_that_is_too_long_gets_the_limit():
    with pytest.raises(ConfigError, match="at most 96"):
        check(FLUX, "a" * 120)


@pytest.mark.parametrize("cls", ["DDIMScheduler", "T5EncoderModel"])
def test_a_class_that_does_not_fit_a_checkpoints_component_is_named(hub, cls):
    real_models.put_on(hub, read_config("flux-dev"))
    config = parse_config(f"extends = 'flux-dev'\ncomponents.transformer.class = '{cls}'", "mine")
    with pytest.raises(ConfigError, match="transformer"):
        review(config, Log("mine", print))


def places(value, path=()):
    """Each key's path, with its table."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        if isinstance(key, str):
            yield (*path, key), value
        yield from places(item, (*path, key))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from(sorted(TABLES)), st.sampled_from(["misspell", "retype", "misplace"]), st.data())
def test_a_misspelt_retyped_or_misplaced_key_is_accepted_or_named(name, change, data):
    keys = list(places(table := copy.deepcopy(TABLES[name])))
    path, owner = keys[data.draw(st.integers(0, len(keys) - 1))]
    value, names = owner.pop(key := path[-1]), [each for each in path if isinstance(each, str)]
    if change == "misspell":
        at = data.draw(st.integers(0, len(key) - 1))
        names.append(wrong := key[:at] + key[at] + key[at:])
        owner[wrong] = value
    elif change == "retype":
        owner[key] = data.draw(st.sampled_from(["word", -1, 0.5, True, [], [1], {"a": 1}]))
    else:
        tables = [((), table), *((where[:-1], each) for where, each in places(table))]
        where, other = tables[data.draw(st.integers(0, len(tables) - 1))]
        other[key], names = value, [*names, *(each for each in where if isinstance(each, str))]
    try:
        check(tomli_w.dumps(table))
    except Error as error:
        assert any(each in str(error) for each in names), (path, str(error))
