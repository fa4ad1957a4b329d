"""Puts the frameworks on the device that the environment names, as on a GPU for each rank."""

import os

import accelerate.checkpointing
import torch
import transformers.training_args
from accelerate import DistributedType, PartialState
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from safetensors.torch import load_model
from support import standin


def device_of(rank):
    if standin.PLUGIN:
        _pass_the_standin_for_a_gpu()
        return _shared(torch.device("standin", 0))
    if os.environ["ALLSTEP_DEVICE"] != "cuda":
        return torch.device("cpu")
    if torch.cuda.device_count() == 1:
        return _shared(torch.device("cuda", 0))
    return torch.device("cuda", rank)


def _shared(device):
    """Accelerate's barrier names the device that has the rank's number."""
    barrier = torch.distributed.barrier
    torch.distributed.barrier = lambda *args, **named: barrier(*args, **named | {"device_ids": [0]})
    return device


def _pass_the_standin_for_a_gpu():
    """Accelerate, transformers and safetensors know their devices by name."""

    def prepare_backend(*_):
        if "LOCAL_RANK" not in os.environ:
            return None, DistributedType.NO
        import allstep  # noqa: F401  No backend of torch's takes the stand-in's tensors.

        return "allstep", DistributedType.MULTI_GPU

    os.environ["ACCELERATE_TORCH_DEVICE"] = "standin:0"
    PartialState._prepare_backend = prepare_backend
    torch.accelerator.empty_cache = lambda: None  # The stand-in's allocator has no cache.
    accelerate.checkpointing.load_model = lambda model, file, device: load_model(model, file)
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True


def lightning_options(job):
    """Lightning's own accelerators do not let ranks share a device."""
    if job.device.type == "cpu":
        return {"accelerator": "cpu"}

    class Shared(CUDAAccelerator if job.device.type == "cuda" else CPUAccelerator):
        parse_devices = staticmethod(int)

        @staticmethod
        def get_parallel_devices(count):
            return [job.device] * count

        def setup_device(self, device):
            if device.type == "cuda":
                super().setup_device(device)

    alone = {"strategy": SingleDeviceStrategy(job.device)} if job.is_stock else {}
    return {"accelerator": Shared(), "devices": job.ranks, **alone}
