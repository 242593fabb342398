"""Compresses data into frames. Each is a header and one extent, so that many cores can share the work."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from runyard.config.units import MIB
from runyard_host.storage.errors import CorruptData
from runyard_host.storage.manifests import MAX_SIZE
from runyard_host.storage.zstd import zstd

EXTENT_BYTES = MIB
"""The most bytes that a frame holds."""
LEVEL = 1
FAST_LEVEL = -10
"""This level takes about half the time, and leaves programs half as large again."""

_HEADER = struct.Struct(">QII")
"""The extent's offset and length, and the length of the zstd frame that follows, which is 0 for a run of zeros."""
_SMALL_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: EXTENT_BYTES.bit_length()}
"""Limits the decompressor's window, for which a frame could otherwise demand 128 MiB."""


class Extent(NamedTuple):
    """A run of bytes at an offset in a disk or a stream."""

    at: int
    length: int
    data: bytes | None
    """The bytes, or None if they are all zeros."""


def pack(extent: Extent, level: int = LEVEL) -> bytes:
    body = zstd.compress(extent.data, level) if extent.data else b""
    return _HEADER.pack(extent.at, extent.length, len(body)) + body


def unpack(part: bytes) -> Iterator[Extent]:
    """Yields a part's extents one at a time, to bound memory. It checks each, since the writer is not trusted."""
    rest = memoryview(part)
    try:
        while rest:
            at, length, stored = _HEADER.unpack_from(rest)
            body, rest = rest[_HEADER.size : _HEADER.size + stored], rest[_HEADER.size + stored :]
            if not 0 < length <= min(EXTENT_BYTES, MAX_SIZE - at):
                raise CorruptData(f"a frame claims {length} bytes at {at}")
            if len(body) < stored:
                raise CorruptData("a frame is cut short")
            yield Extent(at, length, _inflate(body, length) if stored else None)
    except (struct.error, zstd.ZstdError) as error:
        raise CorruptData(f"a frame cannot be read: {error}") from None


def _inflate(body: memoryview, length: int) -> bytes:
    inflater = zstd.ZstdDecompressor(options=_SMALL_WINDOW)
    data = inflater.decompress(body, length + 1)
    if len(data) != length or not inflater.eof or inflater.unused_data:
        raise CorruptData("a frame is not as long as it claims")
    return data
