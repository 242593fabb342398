"""Asks the installation's GitHub which Actions runner is the newest."""

from contextlib import suppress

from runyard.github.auth import Authenticator
from runyard.github.errors import GitHubError
from runyard.github.transport import Transport
from runyard.images.runner import DOWNLOADS, LATEST, parse_release
from runyard.records.catalog import RunnerRelease


async def newest_release(transport: Transport, authenticator: Authenticator) -> RunnerRelease:
    """Raises `GitHubError`.

    Asking anonymously works before there are credentials, but shares a rate limit with others' functions.
    """

    async def ask(path: str, authorization: str = "") -> RunnerRelease:
        url = f"{authenticator.scope.api}/{path}"
        try:
            return parse_release(await transport.send("name the newest Actions runner", "GET", url, authorization))
        except ValueError as error:
            raise GitHubError(str(error)) from None

    with suppress(GitHubError):
        return await ask(LATEST)
    return await ask(f"{authenticator.scope.path}/{DOWNLOADS}", f"Bearer {await authenticator.rest_token()}")
