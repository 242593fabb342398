"""Decides who serves each of a job's restores and saves, whichever protocol it speaks."""

import secrets
from typing import Any

from runyard.protocol.cache import Grant, copy_name, entry_name
from runyard_host.services.bucket import BucketError
from runyard_host.services.cache import entries
from runyard_host.services.cache.entries import Entry
from runyard_host.services.cache.github import GitHubBlob, blob_path
from runyard_host.services.cache.job import Job
from runyard_host.services.cache.uploads import Upload
from runyard_host.services.recent import Recent

BLOB_PATH = "/cache/blobs/entry"
"""Azure's clients expect an account, a container and a blob."""
MAX_KEYS = 10
REMEMBERED = 256
"""A job's latest entries and uploads are kept in memory. Others are read from the bucket again."""
FIRST_UPLOAD_ID = 2**52
"""Ids from here on are not GitHub's, and JavaScript's numbers still hold them."""


class AlreadyExists(Exception):
    """The scope has an entry with that key and version."""


class Session:
    """One job's open transfers. Wherever a method gives None, the request is GitHub's to answer."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.uploads = Recent[str, Upload](REMEMBERED)
        self.saved = Recent[str, bool](REMEMBERED)
        """For each entry whose upload has ended here, this says whether it was saved."""
        self._entries = Recent[str, Entry](REMEMBERED)

    async def find(self, grant: Grant, keys: list[str], version: str) -> Entry | None:
        if self._keeps_entries(*keys) and len(keys) <= MAX_KEYS:
            try:
                return await entries.find(self.job, grant, keys, version)
            except BucketError as error:
                self.job.bucket_failed(error)
        return None

    async def find_copy(self, grant: Grant, key: str, url: str) -> Entry | None:
        return await entries.find_copy(self.job, grant, key, url) if entries.can_store(key) else None

    async def reserve(self, grant: Grant, key: str, version: str) -> Upload | None:
        """Begins an entry that stays in the bucket. Raises `AlreadyExists`."""
        if not (grant.writes and self._keeps_entries(key)) or self.job.received >= grant.max_bytes:
            return None
        name = entry_name(grant.writes, version, key)
        try:
            if await entries.exists(self.job, name):
                raise AlreadyExists
        except BucketError as error:
            self.job.bucket_failed(error)
            return None
        return self.upload(grant, name, _new_id(), is_copy=False)

    def begin_copy(self, grant: Grant, key: str, url: str) -> Upload | None:
        if grant.writes and entries.can_store(key):
            return self.upload(grant, copy_name(grant.writes, blob_path(url), key), _new_id(), is_copy=True)
        return None

    def upload(self, grant: Grant, name: str, number: str, *, is_copy: bool) -> Upload:
        """Returns the upload with that id, which may have begun on another host."""
        return self.uploads.remember(number, self.uploads.get(number) or Upload(self.job, grant, name, number, is_copy))

    def upload_url(self, origin: str, upload: Upload, github_url: str | None = None) -> str:
        return self._url(origin, upload.grant, {"put": upload.name, "id": upload.id, "github": github_url})

    def download_url(self, origin: str, grant: Grant, entry: Entry) -> str:
        self._entries.remember(entry.name, entry)
        return self._url(origin, grant, {"get": entry.name, "at": entry.manifest.saved_at, "github": entry.original})

    async def entry_of(self, ticket: dict[str, Any]) -> Entry | None:
        """Returns the very content that a download URL was made for. Raises `BucketError`."""
        original = GitHubBlob(*ticket["github"]) if ticket["github"] else None
        entry = self._entries.get(ticket["get"])
        if not entry and ticket["at"] and (not original or self.job.bucket_works):
            entry = await entries.load(self.job, ticket["get"])
        if entry and (entry.manifest.saved_at, entry.manifest.etag) == (
            ticket["at"],
            original.etag if original else "",
        ):
            return Entry(entry.name, entry.manifest, original)
        return entries.empty_copy(ticket["get"], original) if original else None

    def _keeps_entries(self, *keys: str) -> bool:
        return self.job.mode == "runyard" and self.job.bucket_works and entries.can_store(*keys)

    def _url(self, origin: str, grant: Grant, ticket: dict[str, Any]) -> str:
        return f"{origin}{BLOB_PATH}?sig={self.job.seal(grant, ticket)}"


def _new_id() -> str:
    return str(FIRST_UPLOAD_ID + secrets.randbelow(FIRST_UPLOAD_ID))
