"""Streams and graph captures, alike on a GPU and on the stand-in device."""

import contextlib
import warnings

import pytest
import torch
from support import standin

CYCLES_PER_SECOND = 1.5e9


def need_streams(device):
    if device.type == "cpu":
        pytest.skip("needs a GPU or the stand-in device")


def need_cuda(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")


def synchronize(device):
    if device.type != "cpu":
        torch.accelerator.synchronize()


def stall(device, seconds):
    """Keeps the current stream of a GPU busy. The stand-in sees a missing wait without that."""
    if device.type == "cuda":
        torch.cuda._sleep(int(seconds * CYCLES_PER_SECOND))


class Stalled(torch.autograd.Function):
    """Multiplies the gradient by `factor`, late."""

    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        stall(gradient.device, 0.05)
        return gradient * context.factor, None


def on_stream(side, function):
    """Calls `function` on the stream `side`, ordered both ways with the current one."""
    main = torch.accelerator.current_stream()
    side.wait_stream(main)
    with side:
        result = function()
    main.wait_stream(side)
    return result


@contextlib.contextmanager
def no_host_wait(device):
    if standin.is_standin(device):
        counter = standin.Counter()
        yield
        assert counter.host_waits == 0
        return
    stall(device, 1)
    stalled = torch.Event(device)
    stalled.record()
    yield
    assert not stalled.query(), "the host waited for the GPU"


@contextlib.contextmanager
def graph_capture(device):
    """On a new stream. Raises at its end if anything has invalidated the capture."""
    with torch.Stream(device):
        if standin.is_standin(device):
            with standin.graph_capture():
                yield
            return
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            yield
        finally:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                graph.capture_end()
