"""The limits of a container, in both versions of cgroups."""

import os

import pytest

from abreast.system import host

GIB = 1 << 30


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def lay(membership, files):
        for name, text in {**files, "membership": membership}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    return lay


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 64),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "300000 100000"}, 3),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("3:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_threads_stay_within_the_quota(cgroups, monkeypatch, membership, files, threads):
    monkeypatch.setattr(host, "cores", lambda: [[cpu] for cpu in range(64)])
    cgroups(membership, files)
    assert host.default_threads() == threads


def test_threads_follow_affinity():
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(allowed)})
        assert host.default_threads() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("membership", "limit", "usage", "stat"),
    [
        ("0::/a/b", "a/memory.max", "a/memory.current", "a/memory.stat"),
        ("4:memory:/x", "memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
    ],
)
def test_a_containers_cached_files_count_as_free(cgroups, membership, limit, usage, stat):
    cgroups(membership, {limit: GIB, usage: 3 * GIB // 4, stat: f"anon 5\ninactive_file {GIB // 2}"})
    assert host.memory() == host.Memory(GIB, 3 * GIB // 4, "the container's memory")
