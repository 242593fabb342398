"""The scale-set client, against the stand-in."""

import gzip
import json
import logging
import ssl
import time

import httpx
import pytest

from runyard.config import GitHubScope, Scope
from runyard.github import errors, transport
from runyard.github.client import GitHubClients as Clients
from runyard.github.wire import MAX_VALUES
from runyard.listening import messages
from runyard_local.standins.github import HANG_UP, GitHub
from runyard_local.world.memory_store import MemoryStore


class Rig:
    def __init__(self):
        self.now, self.pauses = time.time(), []
        self.github = GitHub(clock=lambda: self.now)
        self.store = MemoryStore()
        self.secret = json.dumps({"token": self.github.pat})

    def use_app(self, **more):
        self.secret = json.dumps({"app_id": self.github.app_id, "private_key": self.github.app_private_key} | more)

    def client(self, scope="acme", patience=15, wire=None):
        """Returns a new client, as a cold start would make it."""

        async def read_secret(reference):
            return self.secret

        http = httpx.AsyncClient(transport=wire or self.github.transport())
        clients = Clients(transport.Transport(http, lambda: self.now, patience), self.store, read_secret)
        return clients.at(GitHubScope(url=f"https://ghes.invalid/{scope}", credentials="/the/secret"))


@pytest.fixture
def rig(monkeypatch):
    rig = Rig()

    async def pause(seconds):
        rig.pauses.append(seconds)
        rig.now += seconds

    monkeypatch.setattr(transport.asyncio, "sleep", pause)
    return rig


@pytest.mark.parametrize(
    ("url", "api", "path"),
    [
        ("https://github.com/acme/", "https://api.github.com", "orgs/acme"),
        ("https://www.github.com/acme/app.git", "https://api.github.com", "repos/acme/app"),
        ("https://github.com/Enterprises/big", "https://api.github.com", "enterprises/big"),
        ("https://acme.ghe.com/acme", "https://api.acme.ghe.com", "orgs/acme"),
        ("http://github.localhost/acme", "http://api.github.localhost", "orgs/acme"),
        ("https://git.example.com:8443/acme/app", "https://git.example.com:8443/api/v3", "repos/acme/app"),
    ],
)
def test_a_url_gives_its_api_and_scope(url, api, path):
    assert (Scope.parse(url).api, Scope.parse(url).path) == (api, path)


@pytest.mark.parametrize(
    "url",
    [
        "https://github.com",
        "https://github.com/a/b/c",
        "github.com/acme",
        "http://example.com/a",
        "https://u:p@github.com/a",
    ],
)
def test_a_url_that_is_no_scope_is_refused(url):
    with pytest.raises(ValueError, match="use https://"):
        Scope.parse(url)


@pytest.mark.parametrize("case", ["camel", "pascal", "lower"])
@pytest.mark.parametrize("backend", ["broker", "pipelines"])
@pytest.mark.parametrize(
    ("scope", "app"),
    [("acme", False), ("acme", True), ("acme/app", False), ("acme/app", True), ("enterprises/big", False)],
)
async def test_a_job_goes_through_every_call(rig, scope, app, backend, case):
    rig.github.knobs.backend, rig.github.knobs.key_case = backend, case
    if app:
        rig.use_app()
    client = rig.client(scope)
    assert await client.find_scale_set(await client.group_id("default"), "small") is None
    made = await client.create_scale_set(1, "small", ["small", "linux"])
    assert made == await client.get_scale_set(made.id) == await client.find_scale_set(1, "small")
    session = await client.open_session(made.id, "us")
    assert await client.poll(session, 0, 1) is None
    job = rig.github.queue_job("linux")

    envelope = await client.poll(session, 0, 1)
    if backend == "pipelines":
        offered = [each.runner_request_id for each in await client.offers(made.id)]
        assert (
            offered
            == [each.runner_request_id for each in envelope.jobs()]
            == await client.acquire(made.id, session, offered)
        )
        await client.acknowledge(session, envelope.message_id)
        envelope = await client.poll(session, envelope.message_id, 1)
    assert [each.message_type for each in envelope.jobs()] == ["JobAssigned"]
    assert envelope.statistics.total_assigned_jobs == 1
    for _ in range(2):
        await client.acknowledge(session, envelope.message_id)
    jit = await client.register(made.id, "one")
    assert [jit.runner] == [await client.get_runner(jit.runner.id)] == await client.list_runners()
    runner = rig.github.connect_runner(jit.encoded_jit_config)
    with pytest.raises(errors.JobStillRunning):
        await client.deregister(jit.runner.id)
    rig.github.finish_job(runner)
    await client.deregister(jit.runner.id)

    session = await client.refresh_session(made.id, session.session_id)
    [binding] = messages.bindings("key", (await client.poll(session, envelope.message_id, 1)).jobs(), 0)
    assert (binding.key, binding.job.result, binding.job.name) == ("one", "succeeded", job.name)
    for _ in range(2):
        await client.close_session(made.id, session.session_id)
    await client.update_scale_set(made.id, {"name": "renamed"})
    assert rig.github.scale_set("renamed")
    for _ in range(2):
        await client.delete_scale_set(made.id)
    assert rig.github.scale_sets() == []


async def test_the_admin_token_is_shared_between_invocations_and_renewed_before_it_expires(rig):
    rig.use_app(installation_id=rig.github.installation_id())
    for _ in range(5):
        await rig.client().list_runners()
        rig.now += 160
    assert rig.github.calls.counts["admin_token"] == 1

    rig.now += 45
    await rig.client().list_runners()

    assert (rig.github.calls.counts["admin_token"], rig.github.calls.counts["find_installation"]) == (2, 0)
    assert {call.status for call in rig.github.calls.log if call.kind == "list_runners"} == {200}


async def test_a_token_that_is_refused_early_is_replaced_once(rig):
    client = rig.client()
    await client.list_runners()
    rig.github.expire_tokens("admin")
    assert await client.list_runners() == []

    rig.github.fail("list_runners", 401, times=9)
    with pytest.raises(errors.GitHubError, match="401"):
        await client.list_runners()
    assert rig.github.calls.counts["admin_token"] == 3


@pytest.mark.parametrize(
    ("status", "headers", "pauses"),
    [
        (500, {}, [1, 2, 4, 8]),
        (HANG_UP, {}, [1, 2, 4, 8]),
        (429, {"Retry-After": "3"}, [3] * 4),
        (501, {}, []),
        (403, {}, []),
    ],
)
async def test_failures_that_may_pass_are_retried_four_times(rig, status, headers, pauses):
    rig.github.fail("list_runners", status, times=9, headers=headers)

    with pytest.raises(errors.GitHubError, match="failed to list the runners"):
        await rig.client().list_runners()

    assert rig.pauses == pauses


async def test_only_the_admin_connection_retries_a_refusal(rig):
    rig.github.fail("admin_token", 401)
    rig.github.fail("admin_token", 403)

    assert await rig.client().list_runners() == []


async def test_a_bad_certificate_is_not_retried(rig):
    def refuse(request):
        raise httpx.ConnectError("certificate verify failed") from ssl.SSLCertVerificationError()

    with pytest.raises(errors.GitHubError, match="certificate"):
        await rig.client(wire=httpx.MockTransport(refuse)).list_runners()
    assert rig.pauses == []


async def test_a_reply_past_the_limit_is_refused_without_being_read_whole(rig):
    async def endless():
        while True:
            yield bytes(1 << 20)

    with pytest.raises(errors.GitHubError, match="reply is over"):
        await rig.client(wire=httpx.MockTransport(lambda _: httpx.Response(200, content=endless()))).list_runners()


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({"content": gzip.compress(b'{"token": "t"}'), "headers": {"Content-Encoding": "gzip"}}, "compressed"),
        ({"content": b'{"token": "t", "more": [' + b"0," * MAX_VALUES + b"0]}"}, "not a usable Token"),
    ],
    ids=["compressed", "crowded"],
)
async def test_a_reply_that_would_swell_in_memory_is_refused(rig, reply, cause):
    with pytest.raises(errors.GitHubError, match=cause):
        await rig.client(wire=httpx.MockTransport(lambda _: httpx.Response(200, **reply))).list_runners()


@pytest.mark.parametrize(
    ("secret", "scope", "remedy"),
    [
        (None, "acme", "no GitHub credentials yet"),
        ("ghp_pasted_alone", "acme", "must hold JSON"),
        ('{"token": "ghp_a", "app_id": 1, "private_key": "ghp_b"}', "acme", "must hold JSON"),
        ('{"app_id": 1, "private_key": "ghp_no_key"}', "acme", "whole PEM file"),
        ('{"app_id": 1, "private_key": "ghp_key"}', "enterprises/big", "store a token"),
        ('{"token": "ghp_wrong"}', "acme", "may manage the runners"),
    ],
)
async def test_bad_credentials_are_named_with_the_remedy_and_never_repeated(rig, secret, scope, remedy):
    rig.secret = secret

    with pytest.raises(errors.BadCredentials, match=remedy) as caught:
        await rig.client(scope).list_runners()

    assert "/the/secret" in str(caught.value)
    assert "ghp_" not in str(caught.value)


async def test_no_token_reaches_the_log_or_an_error(rig, caplog):
    caplog.set_level(logging.DEBUG)
    rig.use_app()
    client = rig.client()
    for kind in ("installation_token", "registration_token", "admin_token", "poll", "generate_jit"):
        rig.github.fail(kind, 503)
    made = await client.create_scale_set(1, "small", [])
    session = await client.open_session(made.id, "us")
    with pytest.raises(errors.GitHubError) as unpolled:
        await client.poll(session, 0, 1)
    jit = await client.register(made.id, "one")
    rig.github.fail("generate_jit", 200, body=json.dumps({"encodedJITConfig": jit.encoded_jit_config}).encode())
    with pytest.raises(errors.GitHubError) as caught:
        await client.register(made.id, "two")

    tokens = {call.request.headers["authorization"].split()[1] for call in rig.github.calls.log}
    told = f"{caplog.text} {unpolled.value} {caught.value} {session!r} {jit!r}"
    assert len(tokens) >= 5
    assert "Retrying" in told
    assert not [token for token in (*tokens, jit.encoded_jit_config) if token in told]


async def test_an_app_that_is_not_installed_is_refused_with_the_remedy(rig):
    rig.use_app()
    rig.github.knobs.uninstalled.add("acme")

    with pytest.raises(errors.BadCredentials, match=r"find the App's installation.*may manage the runners"):
        await rig.client().list_runners()


async def test_a_rest_token_is_reused_until_the_credentials_are_rotated(rig):
    async def token_sent():
        with pytest.raises(errors.GitHubError, match="404"):
            await runs.finished(1)
        return rig.github.calls.log[-1].request.headers["authorization"]

    rig.use_app()
    runs = rig.client().runs("acme/app")
    assert await token_sent() == await token_sent()

    rig.secret = json.dumps({"token": rig.github.pat})

    assert await token_sent() == f"Bearer {rig.github.pat}"


@pytest.mark.parametrize(
    "headers", [{"Retry-After": "9" * 5000}, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "9" * 13}]
)
async def test_a_rate_limit_that_names_an_absurd_wait_lasts_an_hour(rig, headers):
    rig.github.fail("registration_token", 429, headers=headers)
    with pytest.raises(errors.RateLimited):
        await rig.client().list_runners()

    rig.now += 3601

    assert await rig.client().list_runners() == []


async def test_a_poll_waits_long_for_its_reply_but_not_for_its_connection(rig):
    timeouts, stand_in = [], rig.github.transport()

    def watch(request):
        timeouts.append(request.extensions["timeout"])
        return stand_in.handle_request(request)

    client = rig.client(wire=httpx.MockTransport(watch))
    made = await client.create_scale_set(1, "small", [])
    await client.poll(await client.open_session(made.id, "us"), 0, 1)

    assert (timeouts[-1]["connect"], timeouts[-1]["read"]) == (transport.REQUEST_TIMEOUT, None)


@pytest.mark.parametrize("app", [True, False])
async def test_a_renamed_repository_is_followed(rig, app):
    rig.github.knobs.renamed = ["acme/old"]
    if app:
        rig.use_app()

    assert await rig.client("acme/old").list_runners() == []


@pytest.mark.parametrize(
    ("status", "location", "calls"),
    [(307, "https://other.invalid/", 1), (307, "http://ghes.invalid/", 1), (302, "/", 1), (307, "/again", 6)],
)
async def test_a_redirect_is_not_followed_to_another_server_or_method_or_for_ever(rig, status, location, calls):
    asked = []
    wire = httpx.MockTransport(
        lambda request: asked.append(request) or httpx.Response(status, headers={"Location": location})
    )

    with pytest.raises(errors.GitHubError, match=str(status)):
        await rig.client(wire=wire).list_runners()

    assert len(asked) == calls


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ({"body": b"no healthy\x1b\nupstream", "headers": {"Content-Type": "text/plain"}}, "400 no healthy upstream$"),
        ({"body": b"bad token ghp_standin", "headers": {"Content-Type": "text/plain"}}, r"400 bad token \.\.\.$"),
        ({"body": b"<html>", "headers": {"Content-Type": "text/html"}}, "400 Bad Request$"),
        ({"type_name": "NovelException"}, r"400 A staged failure\. \[NovelException\]$"),
    ],
)
async def test_an_error_keeps_what_github_said(rig, fault, told):
    rig.github.fail("registration_token", 400, **fault)

    with pytest.raises(errors.GitHubError, match=told):
        await rig.client().list_runners()
