"""The page on a public Space: Gradio's real sign-in, against a loopback provider and Hub."""

import json
import re

import httpx
import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError
from playwright.sync_api import Error as PlaywrightError
from playwright.sync_api import expect
from starlette.requests import Request

from aotpress.config import read_config
from aotpress.errors import RefusedError
from aotpress.precision.presets import PRECISIONS
from aotpress.ui.auth.access import identify
from fakes import real_models
from fakes.hub import WRITER, account
from fakes.loopback import Reply
from fakes.sign_in import FakeSignIn
from pages import build, tab
from processes import app, eventually


@pytest.mark.parametrize(
    ("space", "who", "may"),
    [
        ("Owner/press", account("owner"), True),
        ("team/press", account("member", "admin"), True),
        ("team/press", account("member", "write", token="fineGrained"), True),
        ("team/press", account("Listed"), True),
        ("team/press", account("member", "contributor"), False),
        ("team/press", account("member", "read"), False),
        ("team/press", account("stranger", "admin", organisations=["other"]), False),
        ("team/press", account("list"), False),
    ],
)
def test_who_is_a_maintainer(hub, monkeypatch, space, who, may):
    monkeypatch.setenv("SPACE_ID", space)
    monkeypatch.setenv("AOTPRESS_MAINTAINERS", "first, @listed")
    hub.accounts[token := f"hf_{id(who)}"] = who
    assert identify(None, token).is_maintainer is may


@pytest.mark.parametrize("who", [account("owner", token="read"), account("owner", token=None), None])
def test_a_token_has_to_be_the_maintainers_own_and_able_to_write(hub, monkeypatch, who):
    monkeypatch.setenv("SPACE_ID", "owner/press")
    hub.accounts[token := f"hf_{id(who)}"] = who
    with pytest.raises(RefusedError, match="token"):
        identify(None, token)


def test_a_sign_in_that_has_expired_is_named_in_the_pages_terms(monkeypatch):
    monkeypatch.setenv("SPACE_ID", "owner/press")
    request = Request({"type": "http", "session": {"oauth_info": {"expires_at": 1}}})
    with pytest.raises(RefusedError, match=r"Your sign-in has expired\. Sign in at the top of the page"):
        identify(request).require_maintainer()


def called(url, event, data):
    call = {"fn_index": event["id"], "data": data, "session_hash": f"session-{event['id']}"}
    if not event["queue"]:
        return httpx.post(f"{url}/gradio_api/run/predict", json=call).text
    httpx.post(f"{url}/gradio_api/queue/join", json=call).raise_for_status()
    return httpx.get(
        f"{url}/gradio_api/queue/data", params={"session_hash": call["session_hash"]}, timeout=60
    ).text


def test_visitors_change_nothing_and_see_nothing_private(hub, built, visit, tmp_path):
    store, package = built("tiny-flux")
    hub.upload_folder("team/aoti", store)
    hub.private.add("team/aoti")
    real_models.put_on(hub, read_config("flux-dev").model_copy(update={"model": "team/Unannounced"}))
    hub.accounts |= {"hf_member": account("member", "write"), "hf_stranger": account("stranger")}
    space = {"SPACE_ID": "team/press", "SPACE_AUTHOR_NAME": "team", "AOTI_DATASET_REPO": "team/aoti"}
    files = [f"{package.folder}/{name}" for name in ("samples/aoti.png", "difference.png", "build.log")]

    with FakeSignIn() as provider, app(tmp_path, **space, **provider.variables) as server:

        def signed_in(who):
            provider.account, page = who, visit(server.url)
            page.get_by_role("link", name="Sign in with Hugging Face").click()
            expect(page.get_by_role("link", name=f"Sign out {who['name']}")).to_be_visible()
            return page

        page = signed_in(account("member", "write"))
        expect(page.locator(".model", has=page.get_by_label("tiny-flux"))).to_contain_text("published")
        build(page, "tiny-flux")
        expect(page.locator("#results .skipped")).to_be_visible()
        expect(page.locator("#results").get_by_alt_text("AOTI")).not_to_have_js_property("naturalWidth", 0)
        expect(page.locator("#results .snippet")).to_contain_text(f"@ git+{hub.url}/spaces/team/press")
        member = Client(server.url, oauth_token="hf_member")
        added = member.predict(model="team/Unannounced", api_name="/add_model")
        assert "unannounced" in [each["name"] for each in added["configs"]]
        assert not any(request.path.endswith(".safetensors") for request in hub.requests)
        member.predict(["tiny-flux", "unannounced"], api_name="/start")  # the second is too large for a CPU
        eventually(lambda: member.predict(api_name="/state")["state"] == "done")
        eventually(lambda: sum(b'"state": "done"' in each for each in hub.files("team/aoti").values()) == 2)
        head = hub.head("team/aoti")

        for page in (visit(server.url), signed_in(account("stranger"))):
            expect(page.locator("#progress")).to_contain_text("skipped")
            expect(page.get_by_role("button", name="Compile & publish")).to_be_disabled()
            expect(page.locator("#progress")).to_contain_text("an added config")
            for name in ("Catalogue", "Add a model", "Runs"):
                tab(page, name)
                assert not re.search("unannounced|already published", page.content(), re.IGNORECASE)
            assert "files/" not in page.locator("#results, #catalogue").evaluate_all(
                "all => all.map(x => x.innerHTML).join()"
            )
            for file in [*files, "run.log", "_configs/unannounced.toml", "_configs/another.toml"]:
                assert page.evaluate("url => fetch(url).then(reply => reply.status)", f"files/{file}") == 403

        for client in (Client(server.url), Client(server.url, oauth_token="hf_stranger")):
            for endpoint in (
                "/start",
                "/cancel",
                "/resume",
                "/self_test",
                "/add_model",
                "/start_jobs",
                "/remove_model",
                "/delete_package",
            ):
                with pytest.raises(AppError, match="maintainer"):
                    client.predict(api_name=endpoint)
            state = client.predict(api_name="/state")
            hidden = 1 + len(PRECISIONS)  # the added config, in each precision
            assert (state["log"], len(state["configs"])) == ([], len(added["configs"]) - hidden)
            assert "unannounced" not in json.dumps(state)

        # The buttons' own handlers have no name, and can still be called by their index.
        layout = httpx.get(f"{server.url}/config").json()
        values = {each["id"]: each["props"].get("value") for each in layout["components"]}
        clicks = [
            each for each in layout["dependencies"] if each["backend_fn"] and "click" in str(each["targets"])
        ]
        answers = [called(server.url, event, [values[each] for each in event["inputs"]]) for event in clicks]
        assert ["Only maintainers may do this" in each for each in answers].count(True) == 11
        assert len(clicks) == 13  # the others draw the page, and take the token of whoever started the run
        assert not re.search("unannounced|oauth_token", "".join(answers), re.IGNORECASE)
        assert "unannounced" not in json.dumps(layout)
        assert httpx.post(f"{server.url}/gradio_api/upload", files={"files": b"file"}).status_code == 413
        assert hub.head("team/aoti") == head

        hub.private.clear()
        member.predict(toml="extends = 'tiny-flux'", name="again", api_name="/add_model")
        eventually(lambda: all(httpx.get(f"{server.url}/files/{file}").is_success for file in files))
        for file in ("README.md", f"{package.folder}/manifest.json", "..%2Fstdout"):
            assert httpx.get(f"{server.url}/files/{file}").status_code == 404
        assert WRITER not in visit(server.url).content()


def test_after_a_sign_out_the_tab_holds_no_config_and_the_old_cookie_reads_nothing(hub, visit, tmp_path):
    hub.commit("team/aoti", {"_added/unannounced.toml": b"extends = 'tiny-flux' # unannounced"})
    hub.private.add("team/aoti")
    space = {"SPACE_ID": "team/press", "AOTI_DATASET_REPO": "team/aoti"}
    with FakeSignIn() as provider, app(tmp_path, **space, **provider.variables) as server:
        provider.account, page = account("member", "write"), visit(server.url)
        page.get_by_role("link", name="Sign in with Hugging Face").click()
        expect(page.get_by_role("link", name="Sign out member")).to_be_visible()
        tab(page, "Add a model")
        page.locator(".config", has_text="unannounced").locator("summary").first.click()
        page.get_by_role("button", name="Edit").click()
        expect(page.locator("#toml")).to_have_value(re.compile("unannounced"))
        cookie = {"Cookie": "; ".join(f"{each['name']}={each['value']}" for each in page.context.cookies())}
        assert httpx.get(f"{server.url}/files/run.log", headers=cookie).status_code == 200

        page.get_by_role("link", name="Sign out member").click()
        eventually(lambda: "unannounced" not in stored_in(page))
        page.reload()
        expect(page.get_by_role("link", name="Sign in with Hugging Face")).to_be_visible()
        tab(page, "Add a model")
        expect(page.locator("#toml")).to_have_value("")
        assert "unannounced" not in page.content() + stored_in(page)
        assert httpx.get(f"{server.url}/files/run.log", headers=cookie).status_code == 403


def stored_in(page):
    try:
        page.locator("#header .title").wait_for()
        return page.evaluate("JSON.stringify(sessionStorage)")
    except PlaywrightError:  # it is reloading
        return stored_in(page)


def test_signing_in_with_many_organisations_without_the_scope_or_without_consent(hub, visit, tmp_path):
    def sign_in(page):
        page.get_by_role("link", name="Sign in with Hugging Face").click()

    admin = account("admin", "admin", [*(f"organisation-{index}" for index in range(40)), "Team"])
    with FakeSignIn() as provider, app(tmp_path, SPACE_ID="team/press", **provider.variables) as server:
        provider.account, provider.consents, page = admin, False, visit(server.url)
        sign_in(page)
        expect(page.get_by_role("alert")).to_contain_text("You declined to sign in")
        expect(page.get_by_role("button", name="Compile & publish")).to_be_disabled()

        provider.consents = True
        provider.intercept = lambda request: Reply(503) if request.path == "/token" else None
        sign_in(page)
        expect(page.get_by_role("alert")).to_contain_text("The Hub did not answer your sign-in")

        provider.intercept = None
        sign_in(page)
        expect(page.get_by_role("button", name="Compile & publish")).to_be_enabled()
        assert "declined" not in page.content()

        page = visit(server.url)
        redirect = page.request.get(f"{server.url}/login/huggingface", max_redirects=0)
        assert "read-memberships" in redirect.headers["location"]
        provider.intercept = lambda request: request.query.update(scope=["openid profile"])
        sign_in(page)
        expect(page.locator("#header")).to_contain_text("You are not a maintainer of team/press")
