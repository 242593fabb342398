"""What the hosts' Docker Hub mirror and the control plane say to each other, and what both know about registries."""

import hashlib
import json
import re
from typing import Annotated
from urllib.parse import urlencode

from pydantic import Field

from runyard.config import oci_reference
from runyard.protocol.base import Message
from runyard.protocol.storage import Access

SERVICE = "docker_hub"
PREFIX = "docker-hub/"
CONTENT = f"{PREFIX}1/sha256/"
CLAIMS = f"{PREFIX}1/claims/"
"""The number in these prefixes of the bucket is the version of their format."""
KEPT_DAYS = 14
"""The bucket keeps content for this long after it was fetched."""
MAX_RELAYED_BYTES = 64 * 1024
"""The control plane passes on manifests of up to this size, which fit one message in base64."""
MAX_TOKEN_BYTES = 64 * 1024

OCI_INDEX = "application/vnd.oci.image.index.v1+json"
OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
MANIFEST_TYPES = (
    OCI_INDEX,
    OCI_MANIFEST,
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)

REPOSITORY = oci_reference.REPOSITORY
MAX_REPOSITORY = 255
DIGEST = r"sha256:[0-9a-f]{64}"
TAG = r"[A-Za-z0-9_][A-Za-z0-9._-]{0,127}"


class WantedManifest(Message):
    """A manifest that a host wants the control plane to look up with the installation's login."""

    repository: Annotated[str, Field(max_length=MAX_REPOSITORY, pattern=f"^{REPOSITORY}$")]
    reference: Annotated[str, Field(pattern=f"^(?:{DIGEST}|{TAG})$")]
    """A tag is only resolved, which Docker Hub does not count as a pull. A digest is fetched."""


class MirrorQuestion(Message):
    """Asks for a manifest, or else for the mirror's settings."""

    manifest: WantedManifest | None = None


class MirrorSettings(Message):
    """Tells a host how to run its mirror."""

    url: str | None = None
    """The registry to fetch from, or None if the mirror is turned off."""
    has_login: bool = False
    access: Access | None = None


class FoundManifest(Message):
    """Describes a manifest of a public repository."""

    digest: Annotated[str, Field(pattern=f"^{DIGEST}$")]
    media_type: str
    size: int = Field(ge=0)
    content: str = ""
    """The content is in base64, and is present only if it was fetched."""


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def token_url(registry: str, challenge: str, repository: str) -> str:
    """Returns where a registry's challenge says to get a token to pull one repository, or raises `ValueError`."""
    fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
    realm = fields.get("realm", "")
    if not challenge.lower().startswith("bearer ") or not is_as_safe(realm, registry):
        raise ValueError("the registry names no token service that can be used")
    query = urlencode({"service": fields.get("service", ""), "scope": f"repository:{repository}:pull"})
    return f"{realm}{'&' if '?' in realm else '?'}{query}"


def token_in(body: bytes) -> str:
    """Returns the token in a token service's answer, or raises `ValueError`."""
    answer = json.loads(body)
    token = isinstance(answer, dict) and (answer.get("token") or answer.get("access_token"))
    if not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token)):
        raise ValueError("the token service gave no token")
    return token


def is_as_safe(url: str, registry: str) -> bool:
    """Whether a registry may send us on to this URL. One that uses TLS may not send us to a server that does not."""
    return url.startswith(("https://", registry.partition("//")[0] + "//"))
