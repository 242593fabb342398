"""What an end of the relay makes of whatever is posted to it."""

import base64
from contextlib import suppress

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from runyard.relay import frames
from runyard.relay.frames import Envelope, Frame, Kind, Malformed
from runyard.relay.stream import WINDOW, Stream
from tests.bad_input import seeded, spliced

NUMBERS = st.integers(0, 2 * WINDOW) | st.integers(0, 2**64 - 1)
FRAMES = st.builds(
    Frame,
    st.sampled_from(Kind),
    NUMBERS,
    st.integers(0, 3) | NUMBERS,
    NUMBERS,
    st.integers(0, 3) | st.integers(0, 2**32 - 1),
    st.binary(min_size=1, max_size=20),
)
CONNECTIONS = st.text("abAB01=_-", min_size=1, max_size=20)
ENVELOPE = Envelope("from=", "to=", Frame(Kind.DATA, 1, 2, 3, 4, b"some bytes"))
SEALED = base64.b64decode(ENVELOPE.seal("key", "host"))


@seeded
@given(st.builds(Envelope, CONNECTIONS, CONNECTIONS, st.none() | FRAMES))
def test_an_envelope_opens_as_it_was_sealed(envelope):
    assert Envelope.open(envelope.seal("key", "host").decode(), "key", "host") == envelope


@seeded
@given(spliced(SEALED))
def test_an_envelope_that_was_changed_anywhere_is_refused(data):
    assume(data != SEALED)
    with pytest.raises(Malformed):
        Envelope.open(base64.b64encode(data), "key", "host")


@seeded
@given(spliced(SEALED[32:]) | st.binary())
def test_whatever_the_other_end_signs_is_malformed_or_an_envelope_that_can_be_answered(body):
    try:
        envelope = Envelope.open(base64.b64encode(frames._signature("key", "host", body) + body), "key", "host")
    except Malformed:
        return
    assert Envelope.open(envelope.seal("key", "client"), "key", "client") == envelope


def test_an_envelope_of_a_later_version_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(frames, "VERSION", frames.VERSION + 1)
        text = ENVELOPE.seal("key", "host")

    with pytest.raises(Malformed, match="another version"):
        Envelope.open(text, "key", "host")


@seeded
@given(st.lists(FRAMES, max_size=40))
def test_no_frames_break_a_stream_or_make_it_hold_more_than_its_window(arriving):
    stream = Stream(0)
    for now, frame in enumerate(arriving):
        stream.write(b"typed")
        with suppress(Malformed):
            stream.receive(frame, now)
        while answer := stream.poll(now):
            assert Frame.decode(answer.encode()) == answer

    assert len(stream._received) <= WINDOW
    assert len(stream._in_flight) <= WINDOW
