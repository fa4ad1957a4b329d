"""Writes the files with which transformers opens an output folder."""

import copy
import json
import sys
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from allstep._trainer.finished import FinishedJob
from allstep._trainer.tokenizer import END_TOKENS

# Has the weights for transformers, where they are not those of model.safetensors.
_OTHER_WEIGHTS = "transformers.safetensors"
_BILINEAR = 2  # Pillow's number for that filter.


def _is_a(module: nn.Module, package: str, kind: str) -> bool:
    """Imports nothing: a model of that package has done so."""
    return any(
        base.__name__ == kind and base.__module__.startswith(f"{package}.")
        for base in type(module).__mro__
    )


def _uncompiled(module: nn.Module) -> Any:
    return getattr(module, "_orig_mod", module)


def can_export(module: nn.Module) -> bool:
    module = _uncompiled(module)
    return _is_a(module, "transformers", "PreTrainedModel") or _is_a(module, "peft", "PeftModel")


def export(module: nn.Module, folder: Path, target: Path) -> None:
    """Writes into `target` what belongs beside the model.safetensors in `folder`."""
    job = FinishedJob(folder)
    model = _uncompiled(module)
    weights = None
    if _is_a(model, "peft", "PeftModel"):
        model.save_pretrained(target / "adapter")
        model = copy.deepcopy(model).merge_and_unload()
        weights = model.state_dict()
    config = _config_of(model, job)
    if scale := job.label_scale():
        weights = _in_label_units(model, *scale) or weights
        config.label_mean, config.label_std = scale
    if weights is not None:
        from safetensors.torch import save_file

        # Copies, since that function refuses tied tensors.
        own = {name: it.to("cpu", copy=True).contiguous() for name, it in weights.items()}
        save_file(own, target / _OTHER_WEIGHTS, {"format": "pt"})
        config.transformers_weights = _OTHER_WEIGHTS
    config.to_json_file(target / "config.json")
    tokenizer = _tokenizer_of(job, model) if "data.tokenizer" in job.config else None
    if model.can_generate():
        generation = copy.deepcopy(model.generation_config)
        if tokenizer is not None and job.config["data.format"] == "table":
            ends = job.config.get("data.end_token"), *END_TOKENS
            known = tokenizer.get_vocab()
            generation.eos_token_id = next(
                (known[it] for it in ends if it in known), generation.eos_token_id
            )
        generation.to_json_file(target / "generation_config.json")
    if tokenizer is not None:
        tokenizer.save_pretrained(target)
    elif model.main_input_name == "pixel_values" and job.signature.get("input", [0])[0] == 3:
        (target / "preprocessor_config.json").write_text(json.dumps(_preprocessor(job), indent=2))


def _config_of(model: Any, job: FinishedJob) -> Any:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = job.config["train.dtype"]
    if classes := job.signature.get("classes"):
        config.id2label = dict(enumerate(classes))
        config.label2id = {name: number for number, name in enumerate(classes)}
    if job.config.get("data.target") == "value":
        config.problem_type = "regression"  # Or pipeline() would apply a sigmoid.
    elif classes:
        config.problem_type = "single_label_classification"
    return config


def _in_label_units(model: nn.Module, mean: float, std: float) -> dict[str, Tensor] | None:
    """The weights with the label's scale in the last layer, if that can hold it."""
    name, head = [(name, it) for name, it in model.named_modules() if isinstance(it, nn.Linear)][-1]
    if head.bias is None:
        warnings.warn(
            f"{name} has no bias, so transformers' outputs are not in the label's units: multiply "
            "them by config.label_std and add config.label_mean, or use allstep.load_model()",
            stacklevel=1,
        )
        return None
    weights = model.state_dict()
    weights[f"{name}.weight"] = head.weight.detach() * std
    weights[f"{name}.bias"] = head.bias.detach() * std + mean
    return weights


def _tokenizer_of(job: FinishedJob, model: Any) -> Any:
    transformers = sys.modules["transformers"]
    key = job.key("data.tokenizer")
    path = key.path(key.value)
    file = path / "tokenizer.json" if path.is_dir() else path
    if not path.exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(key.value)
    elif file.name == "tokenizer.json" and file.with_name("tokenizer_config.json").exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(file.parent)
    else:
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(file))
        # A tokenizer.json does not say which token has which role, but the model does.
        for role in ("bos_token", "eos_token", "pad_token"):
            number = getattr(model.config, f"{role}_id", None)
            if isinstance(number, int) and number in tokenizer.added_tokens_decoder:
                setattr(tokenizer, role, tokenizer.convert_ids_to_tokens(number))
    if not model.can_generate():
        tokenizer.model_max_length = job.signature["input"][0]  # Where training cut a text off.
    return tokenizer


def _preprocessor(job: FinishedJob) -> dict[str, Any]:
    """The job's resize, crop and normalisation. CLIP's processor has those steps in that order."""
    resize = job.config.get("data.resize", [])
    _, height, width = job.signature["input"]
    names = ["shortest_edge"] if len(resize) == 1 else ["height", "width"]
    mean, std = (
        values if len(values) == 3 else 3 * (values or [default])
        for values, default in zip(job.input_scale(), (0.0, 1.0), strict=True)
    )
    return {
        "image_processor_type": "CLIPImageProcessor",
        "do_resize": bool(resize),
        "size": dict(zip(names, resize or [height, width], strict=True)),
        "resample": _BILINEAR,
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "image_mean": mean,
        "image_std": std,
    }
