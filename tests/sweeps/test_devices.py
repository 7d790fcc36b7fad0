"""Real processes: several devices, two hosts on loopback, and Ctrl-C."""

import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

WORKER = str(Path(__file__).with_name("device_worker.py"))


def start(*arguments):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*processes):
    try:
        return [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
def test_three_devices():
    (output,) = finish(start(WORKER, 3))
    assert output.endswith("agreed\n"), output


PLACEMENTS = "placed_arguments a_default_device a_mesh_in_context sharded_designs inside_shard_map"


@pytest.mark.slow
@pytest.mark.parametrize("case", PLACEMENTS.split())
def test_placement(case):
    (output,) = finish(start(Path(WORKER).with_name("placement_worker.py"), case))
    assert output.endswith("agreed\n"), output


@pytest.mark.slow
def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    for output in finish(*[start(WORKER, 2, rank, port) for rank in (0, 1)]):
        assert "agreed\n" in output, output


@pytest.mark.slow
def test_ctrl_c_stops_a_long_sweep():
    script = """
import signal, jax, jaxridge as ridge
signal.signal(signal.SIGINT, signal.default_int_handler)
model = ridge.models.Linear([1.0, 2.0], 0.1)
for chunk in ridge.sweep_chunks(jax.random.key(0), model, n=9, ps=[2], lams=[1.0], draws=2 * 10**9):
    print("running", flush=True)
"""
    process = start("-c", script)
    assert "running\n" in process.stdout
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in finish(process)[0]
