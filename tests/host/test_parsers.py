"""Each parser of ours that a guest or its QEMU can feed gives a bounded result or its own error, whatever it is fed."""

import asyncio
import contextlib
import io
import json
import os
import socket
import struct
import unicodedata
from pathlib import Path
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from runyard.protocol.cache import entry_name, escape_key, scope_of, unescape_key
from runyard.protocol.messages import MAX_DETAIL, Diagnostics, MachineReport
from runyard.protocol.usage import Consumption
from runyard_host.machines.runner_log import RunnerLog, printable
from runyard_host.services.cache import twirp
from runyard_host.services.docker_hub import NotServed, routes
from runyard_host.storage.frames import EXTENT_BYTES, Extent
from runyard_host.vm import readings
from runyard_host.vm.blocks import nbd
from runyard_host.vm.disk import qcow2
from runyard_host.vm.errors import FAILURES, VmError
from runyard_host.vm.guest.lines import MAX_LINE_BYTES
from runyard_host.vm.guest_channel import MAX_EVENT_BYTES, GuestChannel
from runyard_host.vm.machine import as_text
from runyard_host.vm.network import resolver
from tests.bad_input import fuzzing, seeded, spliced, spoilt

pytestmark = fuzzing(quick=40, long=3000)

KINDS = st.sampled_from([twirp.PROTOBUF, "application/json"])
ANY_TEXT = st.text(st.characters(), max_size=30)


def holds(examples, *strategies):
    """Runs the decorated check at once, on that many examples."""
    return lambda check: settings(seeded, max_examples=examples)(given(st.tuples(*strategies))(lambda x: check(*x)))()


def joined(*pieces, most=12):
    """Makes text from the pieces that a parser looks for, and from arbitrary ones."""
    return st.lists(st.sampled_from(pieces) | st.text(max_size=4), max_size=most).map("".join)


def test_a_twirp_message_has_its_fields_types_or_is_refused(examples):
    valid = {"key": "a", "restore_keys": ["b", "c"], "version": "1", "ok": True, "entry_id": "7"}
    bodies = spoilt(valid) | spliced(b"\x12\x01a\x1a\x01b\x1a\x01c\x22\x011\x08\x01\x10\x07")

    @holds(examples, st.sampled_from([*twirp.REQUESTS.values(), *twirp.REPLIES.values()]), bodies, KINDS)
    def _(fields, body, kind):
        with contextlib.suppress(ValueError):
            message = twirp.decode(fields, body, kind)
            assert {name: type(value) for name, value in message.items()} == dict(fields.values())


def test_a_twirp_reply_reads_as_it_was_written(examples):
    @holds(examples, st.booleans(), st.integers(0, 2**63 - 1), st.text(), KINDS)
    def _(ok, number, text, kind):
        fields, message = twirp.REPLIES["FinalizeCacheEntryUpload"], {"ok": ok, "entry_id": number, "message": text}
        assert twirp.decode(fields, twirp.encode(fields, message, kind), kind) == message


def test_no_key_or_version_leads_out_of_its_scope(examples):
    scope, keys = "caches/1/repository/scope/", joined("/", "..", "%2F", "~", "~2F", "?", "#", "\0")

    @holds(examples, keys, keys, ANY_TEXT)
    def _(key, more, version):
        name = entry_name(scope, version, key)
        assert (scope_of(name), name.count("/")) == (scope, 6)
        assert all(each.isascii() and (each.isalnum() or each in "/._~-") for each in name)
        assert unescape_key(escape_key(key)) == key
        assert escape_key(key + more).startswith(escape_key(key))


def test_a_path_that_the_mirror_accepts_stays_within_its_repository(examples):
    noise = st.sampled_from([b"..", b"/", b"//", b"@", b":", b"?", b"#", b"%2e", b"\n", b"\\", b"a", b""])
    paths = [b"/v2/library/app/manifests/1.0", b"/v2/a/blobs/sha256:" + b"0" * 64]

    @holds(examples, st.one_of([spliced(path, noise) for path in paths]).map(bytes.decode))
    def _(path):
        with contextlib.suppress(NotServed):
            wanted = routes._wanted(path)
            assert f"/v2/{'/'.join(wanted)}" == path
            assert not {"", ".", ".."} & set(path[1:].split("/")) and not set("@?#%\n\\") & set(path)


def test_a_manifest_has_a_known_type_or_is_not_served(examples):
    @holds(examples, spoilt({"schemaVersion": 2, "mediaType": routes.OCI_INDEX, "manifests": [{"size": 1}]}))
    def _(manifest):
        with contextlib.suppress(NotServed):
            assert routes._media_type(manifest) in routes.MANIFEST_TYPES


def test_the_guest_agents_channel_gives_bounded_events_until_it_fails(examples):
    async def read(sent):
        reader = asyncio.StreamReader(MAX_EVENT_BYTES)
        reader.feed_data(sent)
        reader.feed_eof()
        channel = GuestChannel(reader, None)
        with contextlib.suppress(VmError):
            while True:
                event = await channel.receive()
                assert len(event.text) <= MAX_LINE_BYTES and b"\n" not in event.text.encode()

    with asyncio.Runner() as runner:

        @holds(examples, st.lists(spoilt({"event": "answer", "text": "ok", "code": 0, "ticket": "1"}), max_size=3))
        def _(lines):
            runner.run(read(b"\n".join([*lines, b""])))


def test_whatever_a_guest_says_of_its_use_fits_a_report(examples):
    kill = "Out of memory: Killed process 1 ("

    @holds(examples, spoilt([1, 2, 3, True, "cc1plus"]), joined(kill, ") total-vm", "\x1b", "<"))
    def _(said, console):
        findings = readings.with_kills_on_console(readings.parse_findings(said.decode(errors="replace")), console)
        report = MachineReport(state="busy", consumption=Consumption()).model_copy(
            update={"consumption": Consumption(guest=findings)}
        )
        assert MachineReport.model_validate_json(report.model_dump_json()) == report


def test_whatever_a_runner_prints_ends_in_a_short_plain_verdict(examples):
    words = ("Running job: x", "Listening for Jobs", "Job x", " completed with result: ", "Canceled", "Abandoned")
    lines = joined(
        "2027-01-04 12:00:00Z: ", *words, "Exiting...", "Removed .runner", '"' * 150, "\\", "\x1b[2J", most=4
    )

    @holds(examples, st.lists(lines, max_size=8), st.none() | st.integers(-255, 255))
    def _(output, code):
        log, states = RunnerLog(), ["starting"]
        for line in output:
            log.read(line)
            states.append(log.state)
        ending, detail = log.verdict(code, None)
        report = MachineReport(state="exited", ending=ending, detail=printable(detail))
        assert report.detail.isascii() and report.detail.isprintable()
        assert len(json.dumps(report.detail)) <= MAX_DETAIL + 2
        assert states == sorted(states, key=["starting", "idle", "busy"].index)


def test_a_console_holds_nothing_that_a_terminal_would_obey(examples):
    @holds(examples, joined("\x1b", "[", "2J", "\x9b", "\r", "\a", "]0;").map(str.encode).flatmap(spliced))
    def _(printed):
        assert {each for each in as_text(printed) if unicodedata.category(each) == "Cc"} <= {"\n", "\t"}


def test_whatever_names_a_guest_looks_up_fit_its_diagnostics(examples, tmp_path):
    line = joined("dnsmasq: config ", ".example", "a" * 200, "\x1b", " is NXDOMAIN\n", " is NXDOMAIN\n")

    @holds(examples, line.map(str.encode).flatmap(spliced))
    def _(log):
        (tmp_path / "log").write_bytes(log)
        for refusal in Diagnostics(refusals=resolver.refusals(tmp_path / "log")).refusals:
            assert refusal.destination.isascii() and refusal.destination.isprintable()


def test_a_layer_gives_only_ordered_extents_of_its_disk_or_fails(examples, tmp_path):
    size, valid, layer = 8 * qcow2.CLUSTER, io.BytesIO(), tmp_path / "layer"
    writer = qcow2.Writer(valid, size, Path("base"), "qcow2")
    writer.write(Extent(0, qcow2.CLUSTER, b"\1" * qcow2.CLUSTER))
    writer.write(Extent(2 * qcow2.CLUSTER, qcow2.CLUSTER, None))
    writer.finish()
    # These are the header, the L2 table and the L1 table.
    places = st.sampled_from([*range(0, 104, 4), *(n * qcow2.CLUSTER + 8 * i for n in (2, 3) for i in range(10))])
    flags = st.sampled_from([0, 1, 1 << 62, 1 << 63])
    values = st.integers(0, 2**64 - 1) | st.builds(lambda n, flag: n * qcow2.CLUSTER | flag, st.integers(0, 9), flags)

    @holds(examples, st.lists(st.tuples(places, values), max_size=3), st.none() | places)
    def _(changes, length):
        content = bytearray(valid.getvalue())
        for at, value in changes:
            content[at : at + 8] = value.to_bytes(8)
        layer.write_bytes(content[:length])
        end = 0
        with contextlib.suppress(*FAILURES):
            for at, count, data in qcow2.extents(layer, size):
                assert end <= at < (end := at + count) <= size and count <= EXTENT_BYTES
                assert data is None or len(data) == count
        with contextlib.suppress(*FAILURES):
            qcow2.free_overwritten([layer, layer], size, durable=False)
        assert layer.stat().st_size == len(content[:length])


def test_the_block_server_sends_only_the_disk_that_was_named(examples, tmp_path):
    (tmp_path / "disk").write_bytes(b"D" * 1024 + b"BEYOND" * 100)
    go = b"IHAVEOPT" + struct.pack(">III4sH", 7, 10, 4, b"disk", 0)
    valid = bytes(4) + go + struct.pack(">IHHQQI", 0x25609513, 0, 0, 1, 512, 512)
    descriptor = os.open(tmp_path / "disk", os.O_RDONLY)
    export = SimpleNamespace(size=1024, fileno=lambda: descriptor, begin_read=lambda *_: True)

    def answer(sent):
        ours, theirs = socket.socketpair()
        with ours, theirs.dup():  # A socket that is closed with unread data would reset the connection.
            ours.sendall(sent)
            ours.shutdown(socket.SHUT_WR)
            nbd.serve(theirs, {"disk": export}.get)
            return ours.recv(1 << 20)

    def changed(at, byte):
        return valid[:at] + bytes([byte]) + valid[at + 1 :]

    @holds(examples, spliced(valid) | st.builds(changed, st.integers(0, len(valid) - 1), st.integers(0, 255)))
    def _(sent):
        assert b"BEYOND" not in (received := answer(sent))
        assert b"disk" in sent or b"D" * 9 not in received

    assert answer(valid).endswith(b"D" * 512)
    os.close(descriptor)
