import asyncio
import contextlib

import psutil
import pytest

from runyard.operator_api.host_keys import new_host_key
from runyard.protocol.relay import SshLogin
from tests.leaks import leaks, private_part

pytestmark = [pytest.mark.guest, pytest.mark.full, pytest.mark.timeout(1200, func_only=True)]

SCRIPT = """
touch /tmp/began
echo "listening=$(ss -Hlt '( sport = 22 or sport >= 61000 )' | wc -l)"
until [ /run/runyard -nt /tmp/began ]; do sleep 5; done
while ls /run/runyard | grep -q ssh-; do sleep 1; done
echo "listening=$(ss -Hlt '( sport = 22 or sport >= 61000 )' | wc -l)"
while :; do :; done
"""


async def until_use_is(wanted, machine):
    await machine.in_use()
    while True:
        await asyncio.sleep(2)
        if await machine.in_use() == wanted:
            return


def on_the_host(settings):
    """Returns the agent's and the machines' files, with the guests' own disk layers, and the command lines."""
    paths = [*settings.state_dir.rglob("*"), *settings.data_dir.glob("machines/*/*")]
    found = {str(path): path.read_bytes().decode("latin-1") for path in paths if path.is_file()}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found[f"the command line of process {process.pid}"] = " ".join(process.cmdline())
    return found


async def test_an_offline_guest_serves_ssh_only_when_asked_leaks_no_key_and_is_in_use_only_when_it_works(host, caplog):
    caplog.set_level("DEBUG")
    machine = await host.start(SCRIPT, "offline")
    lines = machine.output()
    assert await anext(lines) == "listening=0"
    await until_use_is(False, machine)

    login = SshLogin(public_key=new_host_key().public, host_key=new_host_key().private)
    reader, writer = await machine.open_ssh(login)
    assert (await reader.readline()).startswith(b"SSH-2.0-OpenSSH")
    emitted = await asyncio.to_thread(on_the_host, host.rig.settings)
    writer.close()

    assert await anext(lines) == "listening=0"
    diagnostics = await machine.diagnostics()
    assert diagnostics.refusals == []
    emitted |= {"the console": diagnostics.console, "the log": caplog.text, "the login": login.model_dump_json()}
    assert any(name.endswith(".qcow2") for name in emitted) and any("-chardev" in text for text in emitted.values())
    # The key is found in the message that carries it, which shows that the search works.
    assert leaks({"the key": [private_part(login.host_key)]}, emitted) == [("the key", "the login")]
    await until_use_is(True, machine)
