"""What a host reports about the way in which it runs guests. A guest cannot see any of this from inside."""

from typing import Annotated, Literal

from pydantic import Field

from runyard.protocol.base import Message

Facility = Literal["huge_pages", "vhost", "pressure", "swap"]
"""Guests run without any of these on their host, but more slowly or at a higher cost."""

MAX_PROBLEM = 600
MAX_TOOLS = 200

_Count = Annotated[int, Field(ge=0, lt=2**63)]
_Problem = Annotated[str, Field(max_length=MAX_PROBLEM)]


class Inspection(Message):
    """Describes one running guest as its host sees it."""

    memory: _Count
    huge_memory: _Count
    """Of the `memory` that its QEMU holds, this many bytes are on huge pages."""
    vhost: bool
    """Whether the kernel moves its packets."""
    stalls_counted: bool
    """Whether the kernel counts the time for which it waits for CPUs and memory."""
    image_blocks: _Count
    blocks_read: _Count
    """Of the `image_blocks` that are stored, guests have read this many while the image was still arriving."""
    image_whole: bool
    image_problem: _Problem = ""
    """Why the image's blocks do not arrive, or why a read of one has failed."""
    templates_exchanged: _Count = 0
    """The host has fetched this many templates from the bucket, or published them there."""
    template_problem: _Problem = ""
    """This says what the host could not do with a shared template, in words that follow the host's name."""
    tools: list[Annotated[str, Field(max_length=100)]] = Field(default=[], max_length=MAX_TOOLS)
    """The image's build has installed these tools."""
    tools_problem: _Problem = ""
    """Which tools the build could not install, in words that follow the image's name."""
