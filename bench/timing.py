"""What the benchmarks share: fair timing on a noisy machine, and tables."""

import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np


def seconds(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def race(calls, rounds=5, budget=4.0):
    """Each call's first time, and its best warm time over rounds in which they take turns.

    A short call is repeated within its turn. A slow one gets fewer turns, and one that takes
    over 25 seconds, which is longer than anything here compiles for, is timed only once.
    """
    first = {name: seconds(call) for name, call in calls.items()}
    best = dict(first)
    for turn in range(rounds):
        for name, call in calls.items():
            if best[name] > 25 or (turn and turn * best[name] > budget):
                continue
            time.sleep(0.15)  # lets the last call's BLAS threads stop spinning
            began, repeats = time.perf_counter(), 0
            while (spent := time.perf_counter() - began) < 0.05 or (repeats < 3 and spent < 0.3):
                best[name], repeats = min(best[name], seconds(call)), repeats + 1
    return first, best


def require_agreement(ours, theirs, tolerance, what):
    """Relative to each value, or for values near zero to a thousandth of the median."""
    ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
    typical = np.median(np.abs(theirs)) or np.mean(np.abs(theirs))
    error = np.max(np.abs(ours - theirs) / (np.abs(theirs) + 1e-3 * typical))
    if not error <= tolerance:
        raise SystemExit(f"{what}: the answers differ by {error:.1e}")
    return error


def peak_memory():
    """Peak resident memory in MiB, on Linux. `getrusage` would count the parent process's."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10


def in_fresh_process(script, *arguments):
    """The numbers on the last line that a script prints."""
    output = subprocess.run(
        [sys.executable, script, *arguments], capture_output=True, text=True, check=True
    )
    return [float(word) for word in output.stdout.splitlines()[-1].split()]


def hardware():
    device = jax.devices()[0]
    if device.platform != "cpu":
        return f"{device.device_kind}, jax {jax.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(": ")[1] for line in lines if "model name" in line), platform.machine())
    return f"{name}, {os.cpu_count()} cores, jax {jax.__version__}"


def duration(value):
    if value < 1e-3:
        return f"{value * 1e6:.0f} µs"
    return f"{value * 1e3:.3g} ms" if value < 0.9995 else f"{value:.3g} s"


def table(title, *columns):
    """Print a Markdown heading and header, and return a function that prints a row."""

    def row(*cells):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)

    print(f"\n{title} ({hardware()})\n")
    row(*columns)
    row(*["---"] * len(columns))
    return row
