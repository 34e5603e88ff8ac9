"""Times kernels by torch's profiler, which also sees those within a CUDA graph. A rehearsal times torch's CPU ops."""

import statistics
from collections import defaultdict

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile


def finish(trial):
    if not trial.rehearsal:
        torch.cuda.synchronize()


def traced(trial, work):
    """Each kernel or copy that the work ran on the GPU: its start and end in microseconds, and its name."""
    activity, place = trial.size((ProfilerActivity.CUDA, DeviceType.CUDA), (ProfilerActivity.CPU, DeviceType.CPU))
    finish(trial)
    with profile(activities=[activity]) as profiler:
        work()
        finish(trial)
    # The raw events, since parsing a long trace into torch's own objects takes many seconds.
    events = [it for it in profiler.profiler.kineto_results.events() if it.device_type() == place]
    origin = min((it.start_ns() for it in events), default=0)
    return sorted(((it.start_ns() - origin) / 1e3, (it.end_ns() - origin) / 1e3, it.name()) for it in events)


def busy_seconds(trace):
    """Work that overlaps counts once."""
    busy = reached = 0
    for start, end, _ in trace:
        busy, reached = busy + max(0, end - max(start, reached)), max(reached, end)
    return busy / 1e6


def record_kernels(trial, label, trace):
    """The costliest first. The median is given, since other checks' processes may interrupt a launch."""
    durations = defaultdict(list)
    for start, end, name in trace:
        durations[name.removeprefix("void ")[:100]].append(end - start)
    rows = [
        {"work": label, "kernel": name, "launches": len(each), "microseconds": round(statistics.median(each), 1)}
        | {"in_all": round(sum(each))}
        for name, each in durations.items()
    ]
    trial.extend("kernel_times", sorted(rows, key=lambda row: -row["in_all"]))
