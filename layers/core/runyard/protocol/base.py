"""What all messages share."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

HostId = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]{0,62}$")]
MachineName = HostId
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, hide_input_in_errors=True, defer_build=True)


def json_values(text: bytes) -> int:
    """At least as many as the JSON holds, at the cost of a scan. A parsed value takes 30 times its shortest text."""
    return 1 + sum(map(text.count, b",[{"))
