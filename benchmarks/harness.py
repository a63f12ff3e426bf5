"""Timing and reporting, shared by the benchmarks."""

import contextlib
import ctypes
import gc
import json
import os
import platform
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

ROUNDS = 9
SECONDS_PER_ROUND = 0.06
FRESH_PROCESSES = 5


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def race(
    ways: dict[str, Callable[[], object]], rounds: int = ROUNDS, calls: int | None = None
) -> dict[str, float]:
    """Each way's median seconds per call. They take turns, so that noise falls on all alike.

    A round makes so many `calls` of each way, or else as many as fill `SECONDS_PER_ROUND`.
    """
    counts = {}
    for name, call in ways.items():
        call()
        counts[name] = calls or max(1, int(SECONDS_PER_ROUND / min(seconds(call), seconds(call))))
    samples = {name: [] for name in ways}
    for _ in range(rounds):
        for name, call in ways.items():
            start = time.perf_counter()
            for _ in range(counts[name]):
                call()
            samples[name].append((time.perf_counter() - start) / counts[name])
    return {name: statistics.median(times) for name, times in samples.items()}


def in_fresh_processes(
    script: str, case: str, ways: list[str], count: int = FRESH_PROCESSES
) -> dict[str, dict[str, float]]:
    """For each way, the medians of the figures that `script case way` prints as JSON."""
    runs = {way: [] for way in ways}
    for _ in range(count):
        # A process may leave the machine warmer or colder for the next.
        for way in random.sample(ways, len(ways)):
            output = subprocess.check_output([sys.executable, script, case, way], text=True)
            runs[way].append(json.loads(output.splitlines()[-1]))
    return {
        way: {key: statistics.median(run[key] for run in figures) for key in figures[0]}
        for way, figures in runs.items()
    }


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def cost_of(call: Callable[[], object], room: int = 0) -> dict[str, float]:
    """The seconds of one call, and the bytes by which it raises the peak of memory. Linux only.

    `room` is the most that it may need. A virtual machine gives idle pages back to its host, and
    a call that happens on those takes several times as long, so that many are touched first.
    """
    # Starting the backend is no part of any way, nor is the collection that imports have made due.
    jax.device_put(np.float32(1)).block_until_ready()
    gc.collect()
    np.ones(room, np.uint8)
    # The peak so far is forgotten, and what the allocator kept from it must not be used again.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, kept = _peak_memory(), []
    elapsed = seconds(lambda: kept.append(call()))
    return {"seconds": elapsed, "bytes": _peak_memory() - before}


def _peak_memory() -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def format_time(value: float) -> str:
    if value < 1e-3:
        return f"{value * 1e6:.3g} µs"
    return f"{value * 1e3:.3g} ms" if value < 1 else f"{value:.3g} s"


def report(case: str, times: dict[str, float], targets: dict[str, float] | None = None) -> None:
    """Prints each peer's time over jaxmeta's, and the least that this ratio is meant to be."""
    print(f"\n{case}\n  {'jaxmeta':<28}{format_time(times['jaxmeta']):>10}")
    for name, value in times.items():
        if name != "jaxmeta":
            ratio = value / times["jaxmeta"]
            target = (targets or {}).get(name)
            verdict = (
                f"  target {target:.2f}: {'met' if ratio >= target else 'MISSED'}" if target else ""
            )
            print(f"  {name:<28}{format_time(value):>10}  {ratio:7.2f}×{verdict}", flush=True)


def report_growth(case: str, times: dict[int, float]) -> None:
    """Prints the time per item at each size, which stays level if growth is linear."""
    cells = (f"{count:,}: {format_time(value / count)}" for count, value in times.items())
    print(f"\n{case}\n  {'   '.join(cells)}", flush=True)


def print_machine() -> None:
    print(
        f"JAX {jax.__version__}, Python {platform.python_version()}, {os.cpu_count()} cores "
        f"({platform.machine()}), {jax.device_count()} × {jax.devices()[0].device_kind}"
    )
