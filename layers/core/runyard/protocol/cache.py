"""What a host's cache service and the control plane tell each other, and how entries lie in the bucket.

Everything of one repository is under `caches/1/REPOSITORY/`, where 1 is the version of this layout:

    SCOPE/entries/VERSION/KEY      The manifest of an entry that only Runyard has.
    SCOPE/copies/BLOB/KEY          The manifest of a copy of a blob that GitHub has.
    SCOPE/data/ENTRY/CHUNK         The chunks of either, where ENTRY is a hash of the manifest's name.
    SCOPE/data/reserved/ID         The name of the entry that an upload with protocol v1 will become.
    used/ENTRY                     An empty object, whose time says when the entry was last restored.
"""

import contextlib
import hashlib
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, Self
from urllib.parse import quote, unquote

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from runyard.protocol.base import Message
from runyard.protocol.storage import Access

SERVICE = "cache"
ROOT = "caches/1/"
SELF_TEST_REPOSITORY = "(self-test)"
"""A self-test's entry is listed under this name, which no repository can have."""
MAX_TOKEN = 16_384
MAX_SCOPES = 4
"""A token names its own ref, a pull request's base and the default branch. More would not fit a session policy."""
MAX_ESCAPED_KEY = 850
"""S3 allows 1,024 bytes for an object's whole name."""
CHECKSUM_BYTES = 4
"""A manifest or a chunk ends in a CRC-32 of its name and its content."""

_Count = Annotated[int, Field(ge=0, lt=2**63)]


class CacheSpec(Message):
    """Tells a host how to serve one runner's Actions cache."""

    mode: Literal["shared", "runyard"]
    site: str
    """The base URL of GitHub's web pages, from which the addresses of its cache follow."""


class Authorize(Message):
    """Asks what a job may do with the cache."""

    type: Literal["authorize"] = "authorize"
    token: str | None = Field(default=None, repr=False, max_length=MAX_TOKEN)
    """This is the job's token. A host that has not seen it, as after a move, gets what it was verified to allow."""


class Grant(Message):
    """What one job may do with the cache."""

    repository: str
    """This is the repository's prefix in the bucket."""
    reads: list[str]
    """These are the prefixes of the scopes that the job may read, in the order in which they are searched."""
    writes: str | None = None
    token_sha256: str
    secret: str = Field(repr=False)
    """Hosts seal the job's URLs with this key, so that the URLs still work after a move."""
    max_bytes: int
    """The job may save this much."""
    expires_at: float


class Authorized(Message):
    """The answer to `Authorize`. Without a grant, the job uses GitHub's cache."""

    grant: Grant | None = None
    access: Access | None = None


class CacheUse(Message):
    """Counts what the cache and the mirror of Docker Hub have done for a job."""

    hits: _Count = 0
    misses: _Count = 0
    saves: _Count = 0
    saved_bytes: _Count = 0
    host_bytes: _Count = 0
    bucket_bytes: _Count = 0
    github_bytes: _Count = 0
    """These three split the restored bytes by where the host found them."""
    github_sent_bytes: _Count = 0
    bucket_reads: _Count = 0
    bucket_writes: _Count = 0
    """These two count requests by their price. S3 charges for a listing as for a write."""
    mirror_bytes: _Count = 0
    docker_hub_bytes: _Count = 0
    """The mirror of Docker Hub served the first of these, and had to fetch the second from Docker Hub."""

    def plus(self, other: Self, times: int = 1) -> Self:
        return self.model_validate({name: max(0, count + times * getattr(other, name)) for name, count in self})


Problem = Literal["address", "token", "control_plane", "bucket", "disk", "damaged", "limit", "service", "mirror"]


class Report(Message):
    """Tells the control plane what a job's cache has done so far. It may be repeated."""

    type: Literal["report"] = "report"
    counter: str = Field(pattern=r"^[0-9a-f]{8}$")
    """This names the counts, which begin again when the job moves or the service restarts."""
    use: CacheUse
    problems: dict[Problem, Annotated[str, Field(max_length=200)]] = {}
    damaged: list[Annotated[str, Field(max_length=1024)]] = Field(default=[], max_length=10)
    """These manifests should be removed, so that their keys can be saved again."""


class Chunk(NamedTuple):
    """A chunk's name within its entry, and the size of its content."""

    name: str
    size: int


class Manifest(BaseModel):
    """Lists an entry's chunks in order. An entry exists once this does."""

    model_config = ConfigDict(defer_build=True)

    version: Literal[1] = 1
    saved_at: float = 0
    etag: str = ""
    """For a copy, this is the ETag of GitHub's blob."""
    chunks: list[Chunk]

    @property
    def size(self) -> int:
        return sum(chunk.size for chunk in self.chunks)

    def encode(self, name: str) -> bytes:
        text = self.model_dump_json().encode()
        return text + zlib.crc32(name.encode() + text).to_bytes(CHECKSUM_BYTES)

    @classmethod
    def decode(cls, name: str, stored: bytes) -> Self | None:
        """Returns None for a manifest that is damaged, or of another version."""
        text, checksum = stored[:-CHECKSUM_BYTES], stored[-CHECKSUM_BYTES:]
        with contextlib.suppress(ValidationError):
            if zlib.crc32(name.encode() + text) == int.from_bytes(checksum):
                return cls.model_validate_json(text)
        return None


@dataclass(frozen=True)
class UploadedChunk:
    """What the name of an uploaded chunk says, so that a host that takes over an upload knows where it belongs."""

    upload: str
    block: str
    attempt: str
    count: int
    """The block has this many chunks."""
    index: int
    size: int

    @property
    def chunk(self) -> Chunk:
        return Chunk(f"{self.upload}-{self.block}-{self.attempt}-{self.count}-{self.index}-{self.size}", self.size)

    @classmethod
    def parse(cls, name: str) -> Self:
        upload, block, attempt, count, index, size = name.split("-")
        return cls(upload, block, attempt, int(count), int(index), int(size))


def copied_chunk(etag: str, blob_size: int, at: int, size: int) -> Chunk:
    """Returns the chunk that holds that part of GitHub's blob. Every host gives it the same name."""
    return Chunk(f"{short_hash(f'{etag} {blob_size}')}-{at}", size)


def are_of_several_uploads(chunk_names: Iterable[str]) -> bool:
    """Whether one entry's chunks come from several uploads or blobs, or from several attempts at one block."""
    names = {tuple(name.split("-")[:3]) for name in chunk_names}
    return len({each[0] for each in names}) > 1 or len(names) > len({each[:2] for each in names})


def results_url_of(site: str) -> str:
    """Returns the address that GitHub gives jobs for protocol v2 and for artifacts."""
    host = site.partition("://")[2]
    if host == "github.com":
        return "https://results-receiver.actions.githubusercontent.com/"
    return f"https://results-receiver.actions.{host}/" if host.endswith(".ghe.com") else f"{site}/"


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def escape_key(key: str) -> str:
    """Spells a key with only the characters that need no quoting in a URL. A prefix of a key stays a prefix."""
    return "k" + quote(key, safe="", errors="surrogatepass").replace("~", "%7E").replace("%", "~")


def unescape_key(escaped: str) -> str:
    return unquote(escaped[1:].replace("~", "%"))


def repository_of(name: str) -> str:
    """Returns the prefix of the repository that an object belongs to."""
    return "/".join(name.split("/")[:3]) + "/"


def scope_of(name: str) -> str:
    """Returns the prefix of the scope that a manifest or a chunk belongs to."""
    return "/".join(name.split("/")[:4]) + "/"


def entry_name(scope: str, version: str, key: str) -> str:
    return f"{scope}entries/{short_hash(version)}/{escape_key(key)}"


def copy_name(scope: str, blob_path: str, key: str) -> str:
    return f"{scope}copies/{short_hash(blob_path)}/{escape_key(key)}"


def is_manifest(name: str) -> bool:
    return name.removeprefix(scope_of(name)).startswith(("entries/", "copies/"))


def reservations_prefix(scope: str) -> str:
    return f"{scope}data/reserved/"


def data_prefix(manifest: str) -> str:
    return f"{scope_of(manifest)}data/{short_hash(manifest)}/"


def use_markers_prefix(repository: str) -> str:
    return f"{repository}used/"


def use_marker(manifest: str) -> str:
    return use_markers_prefix(repository_of(manifest)) + short_hash(manifest)
