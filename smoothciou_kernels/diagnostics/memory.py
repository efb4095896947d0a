"""The peak of the tensors' memory on a CPU, which torch counts only under its profiler."""

import json
import os
import tempfile
from pathlib import Path

from torch.profiler import ProfilerActivity, profile


def cpu_profiler() -> profile:
    os.environ["KINETO_LOG_LEVEL"] = "6"  # Ultralytics' 5 lets the profiler print each start and stop
    return profile(activities=[ProfilerActivity.CPU], profile_memory=True)


def cpu_peak_bytes(profiler: profile) -> int:
    """The peak of the memory that was allocated while this `cpu_profiler` ran."""
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(trace))
        events = [event for event in json.loads(trace.read_bytes())["traceEvents"] if event.get("name") == "[memory]"]
    live: dict[int, int] = {}
    total = peak = 0
    for event in sorted(events, key=lambda event: event["ts"]):
        address, size = event["args"]["Addr"], max(event["args"]["Bytes"], 0)
        total += size - live.get(address, 0)
        live[address], peak = size, max(peak, total)
    return peak
