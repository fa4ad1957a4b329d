"""allstep.load_model(): a finished job's model as an nn.Module."""

import importlib
import json
import math
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from allstep._checkpoint.state_dicts import uncompiled_name
from allstep._trainer.finished import FinishedJob
from allstep._trainer.model import convert, logits_in
from allstep._trainer.networks import build_network
from allstep._trainer.tables import convert_table
from allstep._trainer.task import InputError
from allstep._trainer.user_code import call_factory, find_factory


class LoadedModel(nn.Module):
    """A trained network between the scaling of its inputs and that of its label.

    Attributes:
        network: The network alone, with the names that `model.safetensors` has.
        classes: The name of each output, if the data named its classes.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, job: FinishedJob) -> None:
        super().__init__()
        self.network = network
        self.classes: list[str] = job.signature["classes"]
        self._folder = job.folder
        self._shape: list[int] = job.signature["input"]
        self._label_scale = job.label_scale()
        self._takes_tokens = job.config["data.format"] == "text" or "data.tokenizer" in job.config
        self._is_bfloat16 = job.config["train.dtype"] == "bfloat16"
        dtype = torch.float64 if job.config["train.dtype"] == "float64" else torch.float32
        mean, std = job.input_scale()
        self.register_buffer("mean", self._spread_over_a_sample(mean or [0.0], dtype))
        self.register_buffer("std", self._spread_over_a_sample(std or [1.0], dtype))

    def _spread_over_a_sample(self, values: list[float], dtype: torch.dtype) -> Tensor:
        """The values are those of the channels, or of the last axis, or of every element."""
        tensor = torch.tensor(values, dtype=dtype)
        if len(values) == self._shape[0]:
            return tensor.view(-1, *[1] * (len(self._shape) - 1))
        return tensor.view(self._shape) if len(values) == math.prod(self._shape) else tensor

    def forward(self, inputs: Any, **keywords: Any) -> Tensor:
        """Gives the logits, or the values in the label's own units.

        Args:
            inputs: A batch as a tensor or an array, without `data.mean` and `data.std` applied.
                As in training, `uint8` is divided by 255. A model of text takes token ids.
            **keywords: Further arguments of the network, such as `attention_mask`.
        """
        inputs = torch.as_tensor(inputs, device=self.mean.device)
        inputs = inputs.long() if self._takes_tokens else self._normalised(inputs)
        outputs = logits_in(self.network(inputs, **keywords))
        outputs = outputs.unsqueeze(1) if outputs.dim() == 1 else outputs
        if self._label_scale is None:
            return outputs.to(self.mean.dtype)
        return outputs.double() * self._label_scale[1] + self._label_scale[0]

    def _normalised(self, inputs: Tensor) -> Tensor:
        given = [side for side in inputs.shape[1:] if side != 1]
        is_flattened = len(self._shape) == 1 and math.prod(given) == self._shape[0]
        if not is_flattened and given != [side for side in self._shape if side != 1]:
            raise InputError(
                f"the model takes a batch of samples of the shape {self._shape}, not "
                f"{list(inputs.shape)}. Its read() prepares files as training did."
            )
        values = inputs.reshape(-1, *self._shape).to(self.mean.dtype)
        values = ((values / 255 if inputs.dtype == torch.uint8 else values) - self.mean) / self.std
        return values.bfloat16() if self._is_bfloat16 else values

    def read(self, path: str | os.PathLike[str]) -> Tensor:
        """Makes one batch for this model from files, which it prepares as the job did.

        Args:
            path: What `allstep predict --input` takes, such as a table or a folder of images.
        """
        if self._takes_tokens:
            raise InputError("a model of text takes token ids: make them with its tokenizer")
        job = FinishedJob(self._folder)
        batch, problems = job.read(Path(path).expanduser().absolute(), convert_table)
        for problem in problems:
            warnings.warn(problem, stacklevel=2)
        return batch


def _from_transformers(job: FinishedJob) -> nn.Module | None:
    """A model whose class transformers has, made without the job's code or the hub."""
    listed = job.folder / "model.files"
    if not listed.is_file() or "config.json" not in listed.read_text().splitlines():
        return None
    if (job.folder / "adapter").is_dir():
        return None  # The weights have PEFT's names.
    transformers = importlib.import_module("transformers")
    settings = json.loads((job.folder / "config.json").read_text())
    kind = getattr(transformers, settings["architectures"][0], None)
    return None if kind is None else kind.from_pretrained(job.folder)


def _build(job: FinishedJob) -> nn.Module:
    if (pretrained := _from_transformers(job)) is not None:
        return pretrained
    if not job.signature:
        raise InputError(
            f"the model in {job.folder} was built by a task. Build it as the task does, and call "
            "load_model(folder, network)."
        )
    if "model.python" not in job.config:
        return build_network(job.config, job.signature["input"], job.signature["outputs"])
    key = job.key("model.python")
    try:
        make = find_factory(key)
    except InputError as error:
        raise InputError(
            f"{error}. Build the model, and call load_model(folder, network)."
        ) from None
    return call_factory(key, make, job.config["model.arguments"])


def _load_weights(network: nn.Module, job: FinishedJob) -> None:
    state = network.state_dict()
    names = {uncompiled_name(name): name for name in state if not name.endswith("_extra_state")}
    weights = dict(job.weights())
    if odd := sorted(names.keys() ^ weights.keys()):
        owner = "the network" if odd[0] in names else job.folder / "model.safetensors"
        raise InputError(f"this is not the network that was trained: only {owner} has {odd[0]}")
    state.update((names[name], tensor) for name, tensor in weights.items())
    network.load_state_dict(state)


def load_model(folder: str | os.PathLike[str], network: nn.Module | None = None) -> Any:
    """Loads the model that `allstep train` has written, on the CPU and in eval mode.

    It needs no launcher and no training data. Like the job itself, it runs the code that
    `model.python` names, so load only folders that you trust.

    Args:
        folder: The job's `output.dir`.
        network: The module to load the weights into. It is needed if a `Task` built the model, or
            if the file that `model.python` names is gone.

    Returns:
        An `nn.Module` that takes a batch as the data holds it, applies the job's normalisation, and
        gives the outputs of `allstep predict`. Its `network` is the network alone, `classes` has
        the class names, and `read(path)` makes a batch from what `--input` takes. For a `Task`,
        which prepares its own inputs, it is the network itself.
    """
    job = FinishedJob(Path(folder))
    if network is None:
        with torch.random.fork_rng(devices=[]):
            # The state dict lacks what a model draws into buffers that are not persistent.
            torch.default_generator.manual_seed(job.config["train.seed"])
            network = _build(job)
    convert(network, torch.device("cpu"), getattr(torch, job.config["train.dtype"]))
    _load_weights(network, job)
    return (LoadedModel(network, job) if job.signature else network).eval()
