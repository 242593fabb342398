import asyncio
import json
import shutil
import time

import aiohttp
import httpx
import pytest

from runyard.config.sections.network import BUILT_IN_POLICIES
from runyard.host_api.docker_hub import fetch_public_manifest
from runyard.protocol.docker_hub import CLAIMS, CONTENT, OCI_MANIFEST, WantedManifest, digest_of
from runyard.protocol.messages import ServiceRequest
from runyard_host.services.docker_hub import mirror, sharing
from tests.host.services.cache.rig import eventually
from tests.host.services.docker_hub.hub import LOGIN

pytestmark = pytest.mark.system

APP = "/v2/library/app"


async def pull(host, name=APP, tag="latest"):
    manifest = (await host.get(f"{name}/manifests/{tag}")).raise_for_status()
    parts = [manifest.json()["config"], *manifest.json()["layers"]]
    blobs = await asyncio.gather(*(host.get(f"{name}/blobs/{part['digest']}") for part in parts))
    return {digest_of(reply.content): reply.raise_for_status().content for reply in (manifest, *blobs)}


def refusal(reply):
    """Returns the reason, after checking that the reply is one on which a client goes to Docker Hub."""
    assert (reply.status_code, reply.json()["errors"][0]["code"]) == (404, "NAME_UNKNOWN")
    assert "WWW-Authenticate" not in reply.headers
    return reply.json()["errors"][0]["message"]


async def until_shared(moto, bucket, image):
    def shared():
        s3 = moto.client("s3")
        keys = [each["Key"] for each in s3.list_objects_v2(Bucket=bucket, Prefix=CONTENT).get("Contents", [])]
        return {
            f"sha256:{key.removeprefix(CONTENT)}": s3.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys
        }

    async with asyncio.timeout(30):
        while await asyncio.to_thread(shared) != image:
            await asyncio.sleep(0.1)


async def test_skopeo_pulls_a_hub_image_through_the_mirror_and_goes_on_to_the_origin_when_it_is_refused(
    hub, new_host, registry, tmp_path
):
    async def copy(host, folder):
        origin, at = registry.removeprefix("http://"), host.base_url.netloc.decode()
        (tmp_path / "registries.conf").write_text(
            f'[[registry]]\nprefix = "docker.io"\nlocation = "{origin}"\ninsecure = true\n'
            f'[[registry.mirror]]\nlocation = "{at}"\ninsecure = true\n'
        )
        options = ["--insecure-policy", "--registries-conf", tmp_path / "registries.conf", "copy", "--quiet"]
        skopeo = await asyncio.create_subprocess_exec("skopeo", *options, "docker://app", f"dir:{tmp_path / folder}")
        assert await skopeo.wait() == 0
        return {path.read_bytes() for path in (tmp_path / folder).iterdir() if path.name != "version"}

    image = await hub.push("library/app", "latest")
    assert await copy(await new_host(), "mirrored") == set(image.values())
    assert await copy(await new_host(policy=BUILT_IN_POLICIES["github"]), "direct") == set(image.values())
    assert hub.pulls == {(digest, None): 1 for digest in image}


async def test_a_hundred_jobs_on_five_hosts_fetch_an_image_once(hub, new_host, moto, bucket):
    async def job(host, number):
        connector = aiohttp.TCPConnector(local_addr=(f"127.0.0.{number}", 0))
        async with aiohttp.ClientSession(
            str(host.base_url), connector=connector, headers={"Accept": OCI_MANIFEST}
        ) as http:
            paths = ["manifests/latest", *(f"blobs/{digest}" for digest in list(image)[1:])]
            return [digest_of(await (await http.get(f"{APP}/{path}")).read()) for path in paths]

    image = await hub.push("library/app", "latest")
    hosts = [await new_host() for _ in range(5)]
    pulled = await asyncio.gather(*(job(hosts[number % 5], number) for number in range(1, 101)))
    assert pulled == [list(image)] * 100
    assert hub.pulls == {(digest, None): 1 for digest in image}
    await until_shared(moto, bucket, image)


async def test_a_tag_that_has_moved_is_seen_at_once_and_is_never_guessed(hub, new_host):
    host = await new_host()
    for version in (b"1", b"2"):
        image = await hub.push("library/app", "moving", {"version": version}, layers=1)
        head = await host.head(f"{APP}/manifests/moving")
        assert (head.headers["Docker-Content-Digest"], int(head.headers["Content-Length"])) == next(
            (digest, len(content)) for digest, content in image.items()
        )
        assert await pull(host, tag="moving") == image

    hub.status_for_strangers = 503
    assert "503" in refusal(await host.get(f"{APP}/manifests/moving"))
    assert await pull(host, tag=next(iter(image))) == image


async def test_damaged_copies_on_the_disk_and_in_the_bucket_are_replaced(hub, new_host, moto, bucket, tmp_path):
    image, host = await hub.push("library/app", "latest"), await new_host()
    await pull(host)
    await until_shared(moto, bucket, image)
    for file in tmp_path.glob("host-*/files-1/*"):
        file.write_bytes(file.read_bytes()[::-1])
    assert await pull(host) == image
    assert set(hub.pulls.values()) == {1}

    for digest in image:
        moto.client("s3").put_object(Bucket=bucket, Key=CONTENT + digest.removeprefix("sha256:"), Body=b"poison")
    assert await pull(await new_host()) == image
    await until_shared(moto, bucket, image)


@pytest.mark.parametrize("shortest_range", [1, 700_000])
async def test_a_layer_comes_from_the_bucket_in_ranges_and_damage_in_the_last_is_found(
    hub, new_host, moto, bucket, monkeypatch, shortest_range
):
    monkeypatch.setattr("runyard_host.services.bucket.MIN_RANGE_BYTES", shortest_range)
    image = await hub.push("library/app", "latest")
    await pull(await new_host())
    await until_shared(moto, bucket, image)
    assert await pull(await new_host()) == image
    assert set(hub.pulls.values()) == {1}

    *_, (digest, layer) = image.items()
    damaged = layer[:-1] + bytes([layer[-1] ^ 1])
    moto.client("s3").put_object(Bucket=bucket, Key=CONTENT + digest.removeprefix("sha256:"), Body=damaged)
    assert (await (await new_host()).get(f"{APP}/blobs/{digest}")).content == layer
    assert hub.pulls[digest, None] == 2


async def test_a_damaged_download_is_neither_served_nor_shared_and_holds_no_other_host_up(
    hub, new_host, moto, bucket, monkeypatch
):
    monkeypatch.setattr(sharing, "CLAIM_LIFETIME", 3600)
    *_, (digest, layer) = (await hub.push("library/app", "latest")).items()
    hub.damaging = True
    assert "does not match" in refusal(await (await new_host()).get(f"{APP}/blobs/{digest}"))
    assert moto.client("s3").list_objects_v2(Bucket=bucket, Prefix=CONTENT)["KeyCount"] == 0
    hub.damaging = False
    assert (await (await new_host()).get(f"{APP}/blobs/{digest}")).content == layer


async def test_the_claim_of_a_host_that_has_died_passes_to_one_other(hub, new_host, moto, bucket):
    *_, (digest, layer) = (await hub.push("library/app", "latest")).items()
    hosts = [await new_host() for _ in range(3)]
    claim = json.dumps({"holder": "dead", "until": (until := time.time() + 1)})
    moto.client("s3").put_object(Bucket=bucket, Key=f"{CLAIMS}{digest.removeprefix('sha256:')}/0", Body=claim)
    replies = await asyncio.gather(*(host.get(f"{APP}/blobs/{digest}") for host in hosts))
    assert time.time() > until
    assert ([reply.content for reply in replies], hub.pulls) == ([layer] * 3, {(digest, None): 1})


async def test_pulls_go_on_without_the_bucket(hub, new_host, moto, bucket):
    moto.client("s3").delete_bucket(Bucket=bucket)
    image = await hub.push("library/app", "latest")
    assert await pull(await new_host()) == image


async def test_the_control_plane_hears_of_bytes_and_of_failures_but_not_of_absent_images(hub, new_host, control_plane):
    async def reported(condition):
        return await eventually(lambda: asyncio.sleep(0, any(map(condition, control_plane.reports.values()))))

    image, host = await hub.push("library/app", "latest"), await new_host()
    refusal(await host.get("/v2/library/absent/manifests/latest"))
    assert [await pull(host), await pull(host)] == [image, image]
    manifest, *blobs = map(len, image.values())
    expected = (2 * sum(blobs), manifest + sum(blobs), {})
    await reported(lambda it: (it.use.mirror_bytes, it.use.docker_hub_bytes, it.problems) == expected)

    hub.status_for_strangers = 429
    refusal(await host.get(f"{APP}/manifests/latest"))
    await reported(lambda it: it.problems == {"mirror": "Docker Hub answered 429"})


async def test_a_blob_can_be_resumed(hub, new_host):
    *_, (digest, layer) = (await hub.push("library/app", "latest")).items()
    host, path = await new_host(), f"{APP}/blobs/{digest}"
    rest = await host.get(path, headers={"Range": "bytes=1000-"})
    assert (rest.status_code, rest.content) == (206, layer[1000:])
    assert rest.headers["Content-Range"] == f"bytes 1000-{len(layer) - 1}/{len(layer)}"
    assert (await host.get(path, headers={"Range": f"bytes={len(layer)}-"})).status_code == 416
    assert (await host.head(path)).headers["Content-Length"] == str(len(layer))


async def test_the_login_lifts_the_limit_and_neither_it_nor_its_tokens_reach_a_host(hub, new_host, control_plane):
    image = await hub.push("library/app", "latest")
    hub.status_for_strangers = 429
    assert "429" in refusal(await (await new_host()).get(f"{APP}/manifests/latest"))

    control_plane.configure(login="/hub")
    assert await pull(await new_host()) == image
    manifest, *blobs = image
    assert hub.pulls == {(manifest, "builder"): 1} | {(blob, None): 1 for blob in blobs}
    told = json.dumps(control_plane.answers)
    assert [secret for secret in (*LOGIN.split(":"), *hub.tokens) if secret in told] == []


async def test_a_login_that_is_refused_is_tried_once_and_pulls_go_on_without_it(hub, new_host, control_plane):
    control_plane.configure(login="/hub")
    control_plane.secret = "builder:expired"
    host = await new_host()
    for tag in ("one", "two"):
        image = await hub.push("library/app", tag, {"tag": tag.encode()}, layers=1)
        assert await pull(host, tag=tag) == image
    assert hub.refused_logins == 1


async def test_a_private_image_is_not_served_even_if_the_login_can_read_it(hub, new_host, control_plane, monkeypatch):
    monkeypatch.setattr(mirror, "CONFIRMED_FOR", 0)
    control_plane.configure(login="/hub")
    await hub.push("library/app", "latest")
    image, host = await hub.push("builder/secret", "latest"), await new_host()
    assert await pull(host, "/v2/builder/secret") == image

    hub.private.add("builder/secret")
    manifest, *_, layer = image
    for name in ("/v2/builder/secret", APP):
        refusal(await host.get(f"{name}/manifests/{manifest}"))
        refusal(await host.get(f"{name}/blobs/{layer}"))
    refusal(await host.get("/v2/builder/secret/manifests/latest"))
    async with httpx.AsyncClient() as http:
        for reference in ("latest", manifest):
            wanted = WantedManifest(repository="builder/secret", reference=reference)
            assert await fetch_public_manifest(http, hub.url, LOGIN, wanted) is None


async def test_a_host_is_lent_nothing_for_another_hosts_machine(control_plane):
    assert (await control_plane.ask("runner-1", "docker_hub", {}))["access"]
    for name in ("runner-1", "runner-2"):
        request = ServiceRequest(host="other", serial=1, name=name, service="docker_hub", body={})
        assert await control_plane.access.answer(request) is None


async def test_docker_hub_is_not_asked_for_a_machine_or_a_request_that_is_not_allowed(hub, new_host, control_plane):
    path = f"{APP}/manifests/latest"
    assert "network policy" in refusal(await (await new_host(policy=BUILT_IN_POLICIES["github"])).get(path))
    host = await new_host()
    for bad in (
        f"{path}?ns=registry.example",
        f"{APP}/blobs/latest",
        f"{APP}/tags/list",
        "/v2/_catalog",
        "/v2/library/%2e%2e/%2e%2e/token/manifests/latest",
        "/v2/user@127.0.0.1:9/manifests/latest",
        f"/v2/{'a' * 256}/manifests/latest",
        f"{path}%3Fx",
    ):
        refusal(await host.get(bad))
    refusal(await host.put(path, content=b"{}"))
    control_plane.configure(mirror=False)
    assert "turned off" in refusal(await (await new_host()).get(path))
    control_plane.silent = True
    assert "control plane" in refusal(await (await new_host()).get(path))
    assert hub.requests == 0


async def test_content_past_a_limit_is_left_to_docker_hub(hub, new_host, monkeypatch, tmp_path):
    _, config, first, second = await hub.push("library/app", "latest")
    host = await new_host()
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: (10_000_000, 9_000_000, 1_000_000))
        assert "no room" in refusal(await host.get(f"{APP}/blobs/{first}"))
    with monkeypatch.context() as patch:
        patch.setitem(mirror.MAX_BYTES, "blobs", 1_000_000)
        assert "over the limit" in refusal(await host.get(f"{APP}/blobs/{first}"))
    assert list(tmp_path.glob("host-*/files-1/*")) == []

    monkeypatch.setattr(mirror, "MAX_FETCHED_BYTES", 1_000_000)
    assert [(await host.get(f"{APP}/blobs/{blob}")).status_code for blob in (config, first, second, first)] == [
        200,
        200,
        404,
        200,
    ]


async def test_a_machine_past_its_budget_of_requests_pulls_without_the_bucket(hub, new_host, moto, bucket, monkeypatch):
    image = await hub.push("library/app", "latest")
    await pull(await new_host())
    await until_shared(moto, bucket, image)
    monkeypatch.setattr(mirror, "REQUEST_BURST", 0)
    assert await pull(await new_host()) == image
    assert hub.pulls == {(digest, None): 2 for digest in image}
