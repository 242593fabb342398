from types import SimpleNamespace

import pytest

from runyard_host.vm import pressure
from runyard_host.vm.memory import meminfo
from runyard_host.vm.qemu.confinement import Confinement


@pytest.fixture(autouse=True)
def short_of_memory(monkeypatch):
    monkeypatch.setattr(meminfo, "SHORT_BELOW", 2)


def stalls(some, full, avg60=0):
    return (
        f"some avg10=58.92 avg60={avg60:.2f} avg300=4.08 total={some}\n"
        f"full avg10=54.63 avg60=15.87 avg300=3.62 total={full}\n"
    )


def test_a_hosts_pressure_is_the_share_of_the_last_minute_in_which_a_task_stalled(tmp_path, monkeypatch):
    monkeypatch.setattr(pressure, "_HOST", tmp_path)
    (tmp_path / "cpu").write_text(stalls(1, 1, avg60=54.1))
    (tmp_path / "memory").write_text(stalls(1, 1, avg60=22))

    found = pressure.host_pressure()

    assert (found.cpu, found.memory) == (0.541, 0.22)


def test_a_machine_loses_the_time_that_it_waits_for_cpus_and_for_memory_or_swap(tmp_path):
    record, lost = SimpleNamespace(confinement=Confinement(uid=1, cgroup=[tmp_path])), pressure.LostTime()
    assert lost.seconds(record) == lost.seconds(SimpleNamespace(confinement=None)) == 0

    (tmp_path / "cpu.pressure").write_text(stalls(13_000_000, 12_000_000))
    (tmp_path / "memory.pressure").write_text(stalls(8_000_000, 3_000_000))
    (tmp_path / "memory.stat").write_text("pgfault 900000\npgmajfault 10000\n")
    assert lost.seconds(record) == pytest.approx(15)

    (tmp_path / "memory.stat").write_text("pgfault 900000\npgmajfault 50000\n")
    assert lost.seconds(record) == pytest.approx(17)


def test_stalls_at_a_machines_own_limit_are_not_blamed_on_neighbours(tmp_path, monkeypatch):
    record, lost = SimpleNamespace(confinement=Confinement(uid=1, cgroup=[tmp_path])), pressure.LostTime()
    monkeypatch.setattr(pressure, "_HOST", tmp_path)
    monkeypatch.setattr(meminfo, "SHORT_BELOW", 0)
    lost.seconds(record)
    for name in ("memory", "memory.pressure"):
        (tmp_path / name).write_text(stalls(9_000_000, 9_000_000, avg60=30))
    assert (lost.seconds(record), pressure.host_pressure().memory) == (0, 0)

    monkeypatch.setattr(meminfo, "SHORT_BELOW", 2)
    (tmp_path / "memory.pressure").write_text(stalls(10_000_000, 10_000_000))
    assert lost.seconds(record) == pytest.approx(1)
