"""Refuse at once what the device cannot hold."""

import os

import jax

# For a CPU whose memory cannot be read.
_ASSUMED_MEMORY = 2**40


def _default_device() -> jax.Device:
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def device_memory() -> int:
    """In bytes."""
    stats = _default_device().memory_stats()
    if stats:
        return stats["bytes_limit"]
    return (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if hasattr(os, "sysconf")
        else _ASSUMED_MEMORY
    )


class ResultTooLarge(MemoryError, ValueError):
    """A request whose result the device cannot hold."""


def require_room(what: str, size: int, advice: str) -> None:
    room = device_memory()
    if size > 0.8 * room:
        raise ResultTooLarge(
            f"{what} would take {size / 2**30:,.1f} GiB, "
            f"but the device has {room / 2**30:,.1f} GiB. {advice}"
        )
