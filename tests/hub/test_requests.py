from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import HfApi, get_session

import aotpress
from aotpress.hub import requests
from aotpress.store import open_store


def test_the_timeout_is_set_once_and_holds_while_other_threads_finish(hub, monkeypatch):
    def seen(_):
        return requests.call("look", lambda: HfApi().whoami() and get_session().timeout.read)

    monkeypatch.setenv("AOTPRESS_HUB_TIMEOUT", "20")
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(seen, range(64))) == {40}


def test_a_timeout_that_the_program_has_set_stays(hub):
    get_session().timeout = 7
    assert requests.call("look", lambda: get_session().timeout.read) == 7


@pytest.mark.parametrize("text", ["30s", "0", "-1"])
def test_a_timeout_that_is_no_number_of_seconds_is_named(hub, monkeypatch, text):
    monkeypatch.setenv("AOTPRESS_HUB_TIMEOUT", text)
    with pytest.raises(aotpress.StoreError, match="Write a number of seconds"):
        open_store("me/packages").listing()
