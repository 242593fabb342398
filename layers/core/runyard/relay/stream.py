"""One end of an ordered byte stream over messages that may be lost, repeated or reordered. It does no I/O."""

import math
from collections import deque
from dataclasses import dataclass

from runyard.relay.frames import MAX_PAYLOAD, Frame, Kind, Malformed

WINDOW = 16
"""At most this many segments may be sent and not yet read. This bounds each end's memory."""
ACK_EVERY = 4
ACK_DELAY = 0.2
"""An acknowledgement waits this long, because an answer, such as a key's echo, usually carries it before then."""
SMALL_IN_FLIGHT = 8
"""With this many segments unacknowledged, a short segment waits to be filled."""
SHORTEST_RETRY = 1.0
LONGEST_RETRY = 20.0
KEEP_ALIVE = 20.0


@dataclass
class _Segment:
    payload: bytes
    """The segment's data, which is empty for the end of the stream."""
    sent_at: float | None
    """This is when the segment was sent, or None once it is repeated, since its round trip then cannot be timed."""


class Stream:
    """Numbers, acknowledges and repeats segments. Its user moves the frames and supplies the time."""

    def __init__(self, now: float) -> None:
        self.reset: str | None = None
        """This says why the other end has left, once it has."""
        self.at_end = False
        """Whether all that the other end will ever send has been read."""
        self.heard_at = now
        self._sent_at = now

        self._unsent = bytearray()
        self._ending = self._ended = False
        self._next = self._newest_arrived = 0
        self._limit = WINDOW
        self._in_flight: dict[int, _Segment] = {}
        self._repeats: deque[int] = deque()
        self._round_trip = 0.0
        self._retry_timeout = SHORTEST_RETRY
        self._retry_at = math.inf
        self._asking = False

        self._received: dict[int, bytes] = {}
        self._expected = self._read = self._read_when_told = 0
        self._untold = 0
        self._tell_at = math.inf

    @property
    def writable(self) -> bool:
        return len(self._unsent) < 2 * MAX_PAYLOAD

    @property
    def delivered(self) -> bool:
        """Whether the other end has received everything that was written, and the end of the stream."""
        return self._ended and not self._in_flight

    @property
    def deadline(self) -> float:
        """The time at which `poll`, having returned None, will have a frame to send even if nothing else happens."""
        return min(self._retry_at, self._tell_at, self._sent_at + KEEP_ALIVE)

    def write(self, data: bytes) -> None:
        assert not self._ending
        self._unsent += data

    def end(self) -> None:
        """Ends this direction of the stream. Reading goes on."""
        self._ending = True

    def read(self, now: float) -> bytes:
        """Returns the next bytes in order, if there are any."""
        if self._read == self._expected or self.at_end:
            return b""
        payload = self._received.pop(self._read)
        self._read += 1
        self.at_end = not payload
        if self._read - self._read_when_told >= ACK_EVERY:
            self._tell_at = now
        return payload

    def reconnected(self) -> None:
        """Queues every unacknowledged segment again, since what was in flight on the old connection may be lost."""
        self._repeats = deque(self._in_flight)
        self._retry_timeout = SHORTEST_RETRY
        self._asking = True

    def receive(self, frame: Frame, now: float) -> None:
        """Takes in a frame from the other end. If it raises `Malformed`, nothing has changed."""
        numbered = frame.kind in (Kind.DATA, Kind.END)
        if frame.expected + frame.held.bit_length() > self._next or frame.limit > frame.expected + WINDOW:
            raise Malformed("an acknowledgement of what was never sent")
        if numbered and frame.number >= self._read + WINDOW:
            raise Malformed("a segment beyond the window")
        self.heard_at = now
        self._acknowledge(frame, now)
        if numbered:
            self._keep(frame, now)
        elif frame.kind == Kind.ASK:
            self._tell_at = now
        elif frame.kind == Kind.RESET:
            self.reset = frame.payload[:300].decode(errors="replace")

    def poll(self, now: float) -> Frame | None:
        """Returns the next frame to send, or None if there is none yet."""
        if now >= self._retry_at:
            # Only the oldest segment and overtaken ones are repeated. The rest may just be queued on a slow line.
            newest = max(self._newest_arrived, next(iter(self._in_flight), 0))
            self._repeats += [n for n in self._in_flight if n <= newest and n not in self._repeats]
            # With nothing in flight the window is shut, and the word that it has opened may have been lost.
            self._asking = not self._in_flight
            self._retry_timeout = min(LONGEST_RETRY, 2 * self._retry_timeout)
            self._retry_at = math.inf
        frame = self._repeat(now) or self._fresh(now)
        if self._in_flight or self._has_more:
            self._retry_at = min(self._retry_at, now + self._retry_timeout)
        if frame is None and (self._asking or now >= min(self._tell_at, self._sent_at + KEEP_ALIVE)):
            frame = self._frame(Kind.ASK if self._asking else Kind.ACK, now)
        return frame

    def question(self, now: float) -> Frame:
        return self._frame(Kind.ASK, now)

    def farewell(self, reason: str, now: float) -> Frame:
        return self._frame(Kind.RESET, now, payload=reason.encode()[:300])

    @property
    def _has_more(self) -> bool:
        return bool(self._unsent) or self._ending != self._ended

    def _acknowledge(self, frame: Frame, now: float) -> None:
        arrived = [n for n in self._in_flight if n < frame.expected or frame.held >> (n - frame.expected) & 1]
        for number in arrived:
            self._newest_arrived = max(self._newest_arrived, number)
            if (sent_at := self._in_flight.pop(number).sent_at) is not None:
                # The estimate falls slowly, since on a slow line a full segment takes far longer than a keystroke.
                self._round_trip = max(now - sent_at, 0.9 * self._round_trip)
                self._retry_timeout = min(LONGEST_RETRY, max(SHORTEST_RETRY, 2 * self._round_trip))
        if arrived or frame.limit > self._limit:
            self._retry_at = now + self._retry_timeout if self._in_flight else math.inf
        self._limit = max(self._limit, frame.limit)

    def _keep(self, frame: Frame, now: float) -> None:
        if frame.number >= self._expected:
            self._received.setdefault(frame.number, frame.payload if frame.kind == Kind.DATA else b"")
            while self._expected in self._received:
                self._expected += 1
        self._untold += 1
        urgent = self._untold >= ACK_EVERY or frame.kind == Kind.END
        self._tell_at = min(self._tell_at, now if urgent else now + ACK_DELAY)

    def _repeat(self, now: float) -> Frame | None:
        while self._repeats:
            if segment := self._in_flight.get(number := self._repeats.popleft()):
                segment.sent_at = None
                return self._frame(Kind.DATA if segment.payload else Kind.END, now, number, segment.payload)
        return None

    def _fresh(self, now: float) -> Frame | None:
        filling = len(self._unsent) < MAX_PAYLOAD and len(self._in_flight) >= SMALL_IN_FLIGHT and not self._ending
        if not self._has_more or self._next >= self._limit or filling:
            return None
        number, payload = self._next, bytes(self._unsent[:MAX_PAYLOAD])
        del self._unsent[:MAX_PAYLOAD]
        self._next, self._ended = number + 1, not payload
        self._in_flight[number] = _Segment(payload, now)
        return self._frame(Kind.DATA if payload else Kind.END, now, number, payload)

    def _frame(self, kind: Kind, now: float, number: int = 0, payload: bytes = b"") -> Frame:
        self._sent_at, self._tell_at, self._untold, self._read_when_told = now, math.inf, 0, self._read
        self._asking = False
        held = sum(1 << (each - self._expected) for each in self._received if each > self._expected)
        return Frame(kind, number, self._expected, self._read + WINDOW, held, payload)
