"""Runs the trainer's loop in this process, and makes what its config names in Python."""

import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from allstep import _core
from allstep._dist.description import describe_code
from allstep._trainer.model import Placement, TrainedModel, has_lazy_parts
from allstep._trainer.runner import TaskRunner
from allstep._trainer.tables import convert_table, suggest_table_job
from allstep._trainer.task import InputError, Settings, Task, TaskContext
from allstep._trainer.tokenizer import Tokenizer
from allstep._trainer.user_code import (
    Key,
    call_factory,
    explain,
    find_factory,
    find_member,
    import_place,
)
from allstep._util.rng import seed_beside_torch


def _has_keyword(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(it.name == name or it.kind is it.VAR_KEYWORD for it in parameters)


def make_network(
    key: Key,
    arguments: dict[str, Any],
    placement: Placement,
    input_shape: list[int],
    takes_tokens: bool,
    takes_mask: bool,
) -> TrainedModel:
    seed_beside_torch(placement.seed)
    make = find_factory(key)
    describe_code(placement.group)
    module = call_factory(key, make, arguments)
    if takes_mask and not _has_keyword(module.forward, "attention_mask"):
        raise key.error(
            "rows of text are padded, so the model's forward() must take the keyword "
            "attention_mask, which is 1 for real tokens and 0 for padding"
        )
    if has_lazy_parts(module):
        inputs = torch.zeros(2, *input_shape, dtype=torch.long if takes_tokens else None)
        mask = {"attention_mask": torch.ones_like(inputs)} if takes_mask else {}
        with torch.no_grad():
            module.eval()(inputs, **mask)
    return TrainedModel(module, placement)


def _find_task(key: Key) -> type[Task]:
    place, _, name = (key.value, "", "") if key.value.endswith(".py") else key.value.rpartition(":")
    module = import_place(key, place)
    if name:
        kind = find_member(key, module, name)
    else:
        own = {
            member
            for member in vars(module).values()
            if inspect.isclass(member)
            and member.__module__ == module.__name__
            and issubclass(member, Task)
        }
        whole = [member for member in own if not inspect.isabstract(member)] or [*own]
        if len(whole) != 1:
            names = ", ".join(sorted(member.__name__ for member in whole))
            found = f"the tasks {names}" if whole else "no subclass of allstep.Task"
            raise key.error(f"{Path(place).name} defines {found}; name one as FILE.py:CLASS")
        (kind,) = whole
    if not inspect.isclass(kind) or not issubclass(kind, Task):
        raise key.error(f"{name} is no subclass of allstep.Task")
    if inspect.isabstract(kind):
        missing = ", ".join(f"{method}()" for method in sorted(kind.__abstractmethods__))
        raise key.error(f"{kind.__name__} lacks {missing}")
    return kind


class _WatchedContext(TaskContext):
    """Notes whether the task has looked at `input`."""

    input_was_read = False

    def __getattribute__(self, name: str) -> Any:
        if name == "input":
            object.__setattr__(self, "input_was_read", True)
        return super().__getattribute__(name)


def make_task(
    key: Key, placement: Placement, table: _core.TaskSettings, input: Path | None, workers: int
) -> TaskRunner:
    seed_beside_torch(placement.seed)
    context = _WatchedContext(placement.group, Settings(table), placement.dtype, input)
    kind = _find_task(key)
    describe_code(placement.group)
    runner = TaskRunner(kind(context), placement, workers)
    if input is not None and not context.input_was_read:
        raise InputError(
            f"{kind.__name__} never reads context.input, so it would take its own data for "
            '--input; make dataset("test") from that path'
        )
    return runner


@dataclass(frozen=True)
class Callbacks:
    """All that the trainer's loop, which is C++, calls in Python."""

    make_key: Callable[..., Key]
    make_placement: Callable[..., Placement]
    make_network: Callable[..., TrainedModel]
    make_task: Callable[..., TaskRunner]
    open_tokenizer: Callable[[Key], Tokenizer]
    explain: Callable[[BaseException], tuple[str, str]]
    convert_table: Callable[[dict[str, Any], Path], dict[str, Any]] = convert_table
    suggest_table_job: Callable[[Path, str, str], str] = suggest_table_job


def run() -> int:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    callbacks = Callbacks(Key, Placement, make_network, make_task, Tokenizer, explain)
    return _core.run_trainer([*map(os.fsencode, sys.argv)], callbacks)
