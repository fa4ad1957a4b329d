"""The stand-in device, for Python. Import this before the first tensor goes there.

It does nothing unless ALLSTEP_DEVICE_PLUGIN names the device's library.
"""

import collections
import contextlib
import ctypes
import os
import runpy
import sys
import types

import torch

PLUGIN = os.environ.get("ALLSTEP_DEVICE_PLUGIN")


def is_standin(device):
    return device.type == "standin"


class Counter:
    """Counts what all threads do from its construction on."""

    def __init__(self):
        self._launches = _library.allstep_standin_launches()
        self._host_waits = _library.allstep_standin_host_waits()

    @property
    def launches(self):
        """Operators and copies. Views, allocations and collectives are none."""
        return _library.allstep_standin_launches() - self._launches

    @property
    def host_waits(self):
        """The times that a GPU would have blocked the host."""
        return _library.allstep_standin_host_waits() - self._host_waits

    @property
    def operators(self):
        """The launches by operator, such as "aten::add_"."""
        numbers = range(self._launches, self._launches + self.launches)
        return collections.Counter(
            _library.allstep_standin_launch_name(n).decode() for n in numbers
        )


@contextlib.contextmanager
def graph_capture():
    """On the current stream. A host wait or an event query, by any thread, invalidates it."""
    _library.allstep_standin_begin_capture()
    try:
        yield
    finally:
        valid = _library.allstep_standin_end_capture()
    if not valid:
        raise RuntimeError("operation failed due to a previous error during capture")


def _load():
    library = ctypes.CDLL(PLUGIN, ctypes.RTLD_GLOBAL)
    library.allstep_device_plugin()
    library.allstep_standin_launches.restype = ctypes.c_int64
    library.allstep_standin_host_waits.restype = ctypes.c_int64
    library.allstep_standin_launch_name.argtypes = [ctypes.c_int64]
    library.allstep_standin_launch_name.restype = ctypes.c_char_p
    library.allstep_standin_end_capture.restype = ctypes.c_bool
    library.allstep_standin_set_rng_state.argtypes = [ctypes.c_uint64] * 2
    return library


def _get_rng_state(device=None):
    seed, offset = ctypes.c_uint64(), ctypes.c_uint64()
    _library.allstep_standin_get_rng_state(ctypes.byref(seed), ctypes.byref(offset))
    return torch.tensor(list(bytes(seed) + bytes(offset)), dtype=torch.uint8, device="cpu")


def _set_rng_state(state, device=None):
    _library.allstep_standin_set_rng_state(*state.view(torch.int64).tolist())


def _device_module():
    """What torch expects of torch.<device type>."""
    module = types.ModuleType("standin")
    vars(module).update(
        _is_in_bad_fork=lambda: False,
        _initialized=True,
        _lazy_init=lambda: None,  # Without it, the synchronize() of torch 2.11 does nothing.
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda _: contextlib.nullcontext(),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed_all=lambda seed: _library.allstep_standin_set_rng_state(seed, 0),
        get_rng_state=_get_rng_state,
        set_rng_state=_set_rng_state,
        current_stream=torch.accelerator.current_stream,
        synchronize=torch.accelerator.synchronize,
        stream=lambda stream: stream,
        Stream=torch.Stream,
        Event=torch.Event,
    )
    return module


if PLUGIN:
    _library = _load()
    torch._register_device_module("standin", _device_module())

if __name__ == "__main__":
    # For a script that knows nothing of the device: python -m support.standin SCRIPT ARGUMENT...
    del sys.argv[0]
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
