"""The name of a container image, read as Docker reads it."""

import re
from typing import NamedTuple, Self

DOCKER_HUB = "docker.io"

_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
REPOSITORY = rf"{_COMPONENT}(?:/{_COMPONENT})*"
_REFERENCE = re.compile(
    r"(?:(?P<registry>(?:localhost|[\w-]+(?:\.[\w-]+)+|[\w-]+(?=:))(?::\d{1,5})?)/)?"
    rf"(?P<repository>{REPOSITORY})"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_ECR = re.compile(r"(?P<account>\d{12})\.dkr\.ecr(?:-fips)?\.(?P<region>[a-z0-9-]+)\.amazonaws\.com(?:\.cn)?")
_MAX_LENGTH = 400
_LAST_PORT = 65535


class EcrRegistry(NamedTuple):
    """The account and the region of a private registry in ECR."""

    account: str
    region: str


class OciReference(NamedTuple):
    """A container image in a registry. If it has a digest, its tag means nothing."""

    registry: str
    repository: str
    tag: str
    digest: str | None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises `ValueError` if the text does not name an image."""
        if len(text) > _MAX_LENGTH or not (match := _REFERENCE.fullmatch(text)):
            # The text is not repeated, because it may carry a password.
            raise ValueError("write it as for `docker pull`, like ghcr.io/acme/ci:24 or ghcr.io/acme/ci@sha256:DIGEST")
        registry, repository = match["registry"] or DOCKER_HUB, match["repository"]
        if int(registry.partition(":")[2] or 0) > _LAST_PORT:
            raise ValueError(f"use a port up to {_LAST_PORT}")
        if registry == DOCKER_HUB and "/" not in repository:
            repository = f"library/{repository}"
        return cls(registry, repository, match["tag"] or "latest", match["digest"])

    @property
    def ecr(self) -> EcrRegistry | None:
        match = _ECR.fullmatch(self.registry)
        return EcrRegistry(match["account"], match["region"]) if match else None

    @property
    def on_loopback(self) -> bool:
        """Whether the registry is on the same machine. As with Docker, only such a registry may use plain HTTP."""
        return self.registry.partition(":")[0] in ("localhost", "127.0.0.1")
