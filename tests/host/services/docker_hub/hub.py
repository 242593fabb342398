"""Debian's real registry behind a front that behaves like Docker Hub, and hosts that run the real mirror."""

import asyncio
import contextlib
import gzip
import io
import json
import random
import secrets
import socket
import tarfile
import time
from collections import Counter

import aiohttp
import httpx
from aiohttp import web

from runyard.aws.bucket import S3Bucket
from runyard.config.sections.docker_hub import DockerHub
from runyard.config.sections.network import BUILT_IN_POLICIES
from runyard.host_api.docker_hub import MirrorAccess
from runyard.protocol import cache
from runyard.protocol.docker_hub import OCI_MANIFEST, PREFIX, digest_of
from runyard.protocol.messages import MachineSpec, ServiceRequest, Shape
from runyard.records import Volume
from runyard_host.services.docker_hub.routes import add_routes
from runyard_host.services.link import MAX_QUESTION_BYTES, Caller, ProcessSettings
from runyard_host.services.process import ServicesProcess
from runyard_host.services.server import serve
from runyard_local.world.memory_store import MemoryStore
from tests.host.services.programs import listening, reserved_port

LOGIN = "builder:dckr_pat_secret"


class Hub:
    """Gives tokens for one repository, hides private ones from strangers, and redirects to its blobs."""

    def __init__(self, http, registry):
        self._http, self._registry = http, registry
        self.url = self.storage_url = None
        self.private = set()
        self.tokens = {}
        self.pulls = Counter()
        """This counts GET requests by digest and user."""
        self.requests = self.refused_logins = 0
        self.status_for_strangers = None
        self.damaging = False

    async def push(self, repository, tag, files=None, layers=2, compression=1):
        """Returns the image's manifest, configuration and layers, by digest and in that order."""
        noise = random.Random(f"{repository}:{tag}:{files}")
        archives = [_tar(files or {f"file-{number}": noise.randbytes(1_500_000)}) for number in range(layers)]
        rootfs = {"type": "layers", "diff_ids": [digest_of(archive) for archive in archives]}
        config = json.dumps({"architecture": "amd64", "os": "linux", "config": {}, "rootfs": rootfs}).encode()
        blobs = [config, *(gzip.compress(archive, compression, mtime=0) for archive in archives)]
        types = ["config.v1+json", *["layer.v1.tar+gzip"] * layers]
        described = [
            {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest_of(blob), "size": len(blob)}
            for kind, blob in zip(types, blobs, strict=True)
        ]
        manifest = json.dumps({"schemaVersion": 2, "config": described[0], "layers": described[1:]}).encode()
        base = f"{self._registry}/v2/{repository}"
        for blob in blobs:
            async with self._http.post(f"{base}/blobs/uploads/", raise_for_status=True) as upload:
                url = f"{upload.headers['Location']}&digest={digest_of(blob)}"
            (await self._http.put(url, data=io.BytesIO(blob), raise_for_status=True)).release()
        headers = {"Content-Type": OCI_MANIFEST}
        (
            await self._http.put(f"{base}/manifests/{tag}", data=manifest, headers=headers, raise_for_status=True)
        ).release()
        return {digest_of(content): content for content in (manifest, *blobs)}

    async def token(self, request):
        user = None
        if header := request.headers.get("Authorization"):
            if ":".join(aiohttp.BasicAuth.decode(header)[:2]) != LOGIN:
                self.refused_logins += 1
                raise web.HTTPUnauthorized
            user = "builder"
        repository, token = request.query["scope"].split(":")[1], secrets.token_hex(16)
        self.tokens[token] = user, repository if user or repository not in self.private else None
        return web.json_response({"token": token, "expires_in": 300})

    async def api(self, request):
        self.requests += 1
        user, granted = self.tokens.get(request.headers.get("Authorization", "").removeprefix("Bearer "), (None, None))
        repository = request.path.removeprefix("/v2/").rsplit("/", 2)[0]
        if granted != repository or (repository in self.private and not user):
            challenge = f'Bearer realm="{self.url}/token",service="registry.docker.io"'
            raise web.HTTPUnauthorized(headers={"WWW-Authenticate": challenge})
        _, kind, reference = request.path.rsplit("/", 2)
        if self.status_for_strangers and not user and (kind == "manifests" or self.status_for_strangers >= 500):
            return web.Response(status=self.status_for_strangers)
        if request.method == "GET" and kind != "tags":
            self.pulls[reference, user] += 1
            if kind == "blobs":
                signed = f"{self.storage_url}/storage{request.path}?signature=a%2Fb"
                return web.Response(status=307, headers={"Location": signed})
        return await self._forward(request, request.path)

    async def storage(self, request):
        if "Authorization" in request.headers or not request.raw_path.endswith("?signature=a%2Fb"):
            raise web.HTTPForbidden
        response = await self._forward(request, request.path.removeprefix("/storage"))
        if self.damaging:
            response.body = response.body[::-1]
        return response

    async def _forward(self, request, path):
        accept = {"Accept": request.headers.get("Accept", "*/*")}
        async with self._http.request(request.method, self._registry + path, headers=accept) as reply:
            kept = ("Content-Type", "Content-Length", "Docker-Content-Digest")
            headers = {name: reply.headers[name] for name in kept if name in reply.headers}
            return web.Response(status=reply.status, body=await reply.read(), headers=headers)


def _tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


@contextlib.contextmanager
def real_registry(directory):
    settings = {"version": "0.1", "storage": {"filesystem": {"rootdirectory": str(directory)}}}
    with reserved_port() as port:
        (directory / "config.yml").write_text(json.dumps(settings | {"http": {"addr": f"127.0.0.1:{port}"}}))
        with listening(["docker-registry", "serve", directory / "config.yml"], port) as url:
            yield url


@contextlib.asynccontextmanager
async def running_hub(registry):
    async with aiohttp.ClientSession() as http:
        hub, app = Hub(http, registry), web.Application()
        app.router.add_get("/token", hub.token)
        app.router.add_get("/v2/{rest:.*}", hub.api)
        app.router.add_get("/storage/{rest:.*}", hub.storage)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        for _ in range(2):
            await web.TCPSite(runner, "127.0.0.1", 0).start()
        hub.url, hub.storage_url = (f"http://127.0.0.1:{port}" for _, port in runner.addresses)
        try:
            yield hub
        finally:
            await runner.cleanup()


class ControlPlane:
    """Gives the real answers to the mirror's questions, and keeps them. Every machine is on the host that asks."""

    def __init__(self, http, hub, s3, sts, bucket):
        self.answers, self.secret, self.silent = [], LOGIN, False
        self.reports = {}
        """This has each machine's latest report."""
        self.access = MirrorAccess(
            config=DockerHub(url=hub.url),
            store=MemoryStore(),
            http=http,
            lend=lambda host: S3Bucket(s3, bucket).share(sts, "arn:aws:iam::123456789012:role/objects", PREFIX, host),
            secret=self._secret,
            clock=time.time,
        )

    def configure(self, **settings):
        self.access.config = DockerHub(url=self.access.config.url, **settings)

    async def _secret(self, reference):
        return self.secret

    async def ask(self, machine, service, body):
        if self.silent:
            return None
        if service == cache.SERVICE:
            self.reports[machine] = cache.Report.model_validate(body)
            return {}
        await self.access.store.update(
            Volume, machine, lambda old: old or Volume(key=machine, of="runner", holder="host")
        )
        request = ServiceRequest(host="host", serial=1, name=machine, service=service, body=body)
        self.answers.append(answer := await self.access.answer(request))
        return answer


@contextlib.asynccontextmanager
async def running_host(directory, control_plane, policy=BUILT_IN_POLICIES["internet"]):
    """Yields a client of a host's mirror. Each source address on loopback is a machine of its own."""
    spec = MachineSpec(shape=Shape(image=None, vcpus=1, memory=1, disk=1), network=[policy])
    agent = ServicesProcess(None, lambda at: Caller(name=f"runner-{at.split('.')[3]}", spec=spec), control_plane.ask)
    directory.mkdir(exist_ok=True)
    listener, (ours, theirs) = socket.create_server(("127.0.0.1", 0)), socket.socketpair()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    settings = ProcessSettings(listener=listener.detach(), link=theirs.detach(), directory=directory)
    reader, writer = await asyncio.open_unix_connection(sock=ours, limit=MAX_QUESTION_BYTES)
    serving = asyncio.create_task(serve(settings, [add_routes]))
    answering = asyncio.create_task(agent._answer_all(reader, writer))
    try:
        async with httpx.AsyncClient(
            base_url=url, headers={"Accept": OCI_MANIFEST}, timeout=60, verify=False
        ) as client:
            yield client
    finally:
        writer.close()
        await asyncio.gather(serving, answering)
        agent._reports.close()
