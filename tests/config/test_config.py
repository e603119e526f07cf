import pytest

from aotpress import ConfigError
from aotpress.config import model_files, read_config, shipped
from aotpress.events import Log
from aotpress.sources import prepare
from aotpress.store import open_store

MINIMAL = 'model = "owner/model"\n[[examples]]\nprompt = "a"\n'


@pytest.fixture
def read(tmp_path):
    def read(text, name="mine"):
        (tmp_path / f"{name}.toml").write_text(text)
        return read_config(str(tmp_path / f"{name}.toml"))

    return read


@pytest.mark.parametrize("name", shipped())
def test_every_shipped_config_is_valid(name):
    config = read_config(name)
    assert config.name == name
    assert config.description
    assert (config.weights == "random") == name.startswith("tiny-")
    if config.pipeline:
        prepare(config.randomised(), Log(name, print))  # holds the examples against the class


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dtpye = 'float32'\n" + MINIMAL, "unknown key `dtpye`. Did you mean `dtype`?"),
        (MINIMAL + "[gpu]\nsecs = 1", "in `gpu`: unknown key `secs`. Did you mean `seconds`?"),
        (MINIMAL + "[axes.n]\ndims = ['x']\nrange = [1, 2]", "Write it like hidden_states[1]"),
        (MINIMAL + "[axes.n]\ndims = ['x[0]']\nrange = [4, 2]", "1 <= low < high"),
        ("quantize = 'int4'\n" + MINIMAL, "no scheme named 'int4'. Did you mean `int8`?"),
        ("model = 'a/b'", "has no example"),
        ("[[examples]]\nprompt = 'a'", "names no model"),
        ("model = ", "is not valid TOML"),
        ("extends = 'mine.toml'", "extends itself"),
        ("extends = 'flux-dve'", "Did you mean `flux-dev`?"),
        ("extends = '~nobody-at-all/base.toml'", "the home of no user"),
        ('extends = "base\\u0000.toml"', "has a NUL character"),
        pytest.param("random" + ".a" * 3000 + " = 1", "nested too deeply", id="deep"),
        pytest.param("a." * 400_000 + "a = 1", "nested too deeply", id="a key that takes minutes to parse"),
        pytest.param("x = {" + "'a' . " * 100_000 + "a = 1}", "nested too deeply", id="quoted"),
        pytest.param(
            f"descriptio = '{'a.' * 99}' # {'b.' * 99}\n" + MINIMAL, "`description`", id="dots in text"
        ),
        ("setup = 'model.py'\n" + MINIMAL, "Write it like file.py:function"),
        ("setup = 'lost.py:make'\n" + MINIMAL, "The path in `setup` is relative to the config"),
        ("requirements = ['timm']\n" + MINIMAL, "are for a `setup`"),
        ("setup = 'a.py:f'\nrequirements = ['--index-url x']\n" + MINIMAL, "is not a requirement"),
        pytest.param("#" * 1_000_001, "larger than 1 MB", id="huge"),
    ],
)
def test_a_mistake_is_named(read, text, message):
    with pytest.raises(ConfigError) as caught:
        read(text)
    assert message in str(caught.value)


def test_extending_a_loop_of_links_is_a_mistake_too(read, tmp_path):
    (tmp_path / "loop.toml").symlink_to("loop.toml")
    with pytest.raises(ConfigError, match="symbolic links"):
        read("extends = 'loop.toml'")


def test_extending_merges_tables_and_replaces_the_rest(read):
    config = read("extends = 'flux-dev'\nmodel = 'me/tuned'\n[axes.image_tokens]\nrange = [1024, 4096]")
    base = read_config("flux-dev")
    assert (config.name, config.model, config.examples) == ("mine", "me/tuned", base.examples)
    assert config.axes["image_tokens"].range == (1024, 4096)
    assert config.axes["image_tokens"].dims == base.axes["image_tokens"].dims


def test_only_what_decides_the_package_changes_the_hash(read):
    def config_hash(text):
        return read(text).build_key().config_hash

    cosmetic = "# note\ndescription = 'mine'\ndtype = 'bfloat16'\n" + MINIMAL + "[gpu]\nseconds = 9"
    assert config_hash(cosmetic) == config_hash(MINIMAL)
    assert config_hash("dtype = 'float32'\n" + MINIMAL) != config_hash(MINIMAL)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "wan22-i2v.TOML"
    path.write_text(model_files()["wan22-i2v"].read_text(), encoding, newline=newline)
    assert read_config(str(path)).build_key() == read_config("wan22-i2v").build_key()


@pytest.mark.parametrize("word", ["BF16", "bf16", "torch.bfloat16", " BFloat16"])
def test_a_dtype_has_many_spellings(read, word):
    assert read(f"dtype = '{word}'\n{MINIMAL}").dtype == "bfloat16"


@pytest.mark.parametrize(
    ("link", "revision"),
    [
        ("https://huggingface.co/owner/model.v1", None),
        ("hf.co/owner/model.v1/", None),
        ("https://huggingface.co/owner/model.v1?library=diffusers", None),
        ("https://huggingface.co/owner/model.v1/blob/main/model_index.json", None),
        ("https://huggingface.co/owner/model.v1/tree/refs%2Fpr%2F3", "refs/pr/3"),
    ],
)
def test_a_pasted_link_names_a_model(read, link, revision):
    config = read(MINIMAL.replace("owner/model", link))
    assert (config.model, config.revision) == ("owner/model.v1", revision)


def test_a_pasted_link_names_a_destination():
    assert str(open_store("https://huggingface.co/datasets/me/packages/tree/main")) == "me/packages"
    assert str(open_store("https://huggingface.co/me/packages")) == "models/me/packages"
