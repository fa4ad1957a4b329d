"""The stages, in the order of what they tell. A ctest entry joins one by its label stage:NAME."""

from typing import NamedTuple


class Stage(NamedTuple):
    name: str
    budget: int  # In seconds, for 16 cores and one GPU.
    what: str
    targets: tuple[str, ...] = ()  # What must be built for it.


_PYTHON = ("allstep", "allstep_python")
_TRAINER = ("allstep", "allstep-train", "allstep-bench")
_RUNTIME = (*_PYTHON, "runtime_test")
_OTHERS = ("allstep_examples", "conformance_gpu", "job", "probe_task", "step")

STAGES = {
    stage.name: stage
    for stage in [
        Stage("build", 90, "What the chosen stages need", _TRAINER),
        Stage("demo", 25, "`allstep doctor`, and the trainer on Fashion-MNIST", _TRAINER),
        Stage("exactness", 95, "The C++ and Python suites, against one process", _RUNTIME),
        Stage("timings", 70, "ResNet-50 and GPT-2 beside plain PyTorch and DDP; sharding", _PYTHON),
        Stage("faults", 85, "NaN, mismatches, lost ranks, `--min-ranks`", (*_PYTHON, "survivor")),
        Stage("frameworks", 80, "The adapters, also in fp16 and bf16; DDP and FSDP2", _PYTHON),
        Stage(
            "rest",
            35,
            "Two pretended hosts, a Python model in the trainer, optimizers",
            (*_PYTHON, *_TRAINER, "job"),
        ),
        Stage("long", 480, "All other tests of a device", (*_RUNTIME, *_TRAINER, *_OTHERS)),
    ]
}
