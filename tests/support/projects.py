"""The README's loops as whole programs, and builds of allstep that reuse this one's objects."""

import contextlib
import re
import shutil
import textwrap

from support.programs import BUILD, SOURCE

CPP_PROGRAM = """
#include <allstep/allstep.h>
#include <torch/torch.h>
#include <iostream>

int main() {{
  torch::manual_seed(0);
  torch::set_default_dtype(caffe2::TypeMeta::Make<double>());
  const torch::Tensor x = torch::randn({{257, 4}}), y = x.argmax(1);
  torch::nn::Linear model(4, 4);
{loop}
  std::cout.precision(15);
  if (group.rank() == 0) std::cout << model->weight.square().sum().item<double>() << '\\n';
}}
"""

PYTHON_PROGRAM = """
import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
inputs = torch.randn(257, 4)
data = test_data = TensorDataset(inputs, inputs.argmax(1))
model = torch.nn.Linear(4, 4)
{loop}
if group.rank == 0:
    print(model.weight.square().sum().item())
"""


def readme_loop(language):
    blocks = re.findall(rf"```{language}\n(.*?)```", (SOURCE / "README.md").read_text(), re.DOTALL)
    (loop,) = (block for block in blocks if "Replica" in block)
    return loop


def write_readme_program(folder, language):
    template, name = (CPP_PROGRAM, "main.cpp") if language == "cpp" else (PYTHON_PROGRAM, "main.py")
    # With a seed, PyTorch alone can tell the order of the samples.
    seed = ", .seed = 0" if language == "cpp" else ", seed=0"
    loop = re.sub(r"batch_size ?= ?128", rf"\g<0>{seed}", readme_loop(language))
    (folder / name).write_text(textwrap.dedent(template).format(loop=loop))
    return folder / name


def one_process_result():
    """What both programs must print, from PyTorch alone."""
    import torch

    torch.manual_seed(0)
    x = torch.randn(257, 4, dtype=torch.float64)
    model = torch.nn.Linear(4, 4, dtype=torch.float64)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for epoch in range(10):
        for batch in torch.randperm(257, generator=torch.manual_seed(epoch)).split(128):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x[batch]), x[batch].argmax(1)).backward()
            optimizer.step()
    return model.weight.square().sum().item()


def cached(name):
    """A variable of the build under test."""
    found = re.search(rf"^{name}:\w+=(.*)$", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE)
    return found[1]


@contextlib.contextmanager
def sibling_build(name):
    """A build folder beside the one under test, where ccache sees the same relative paths."""
    folder = BUILD.with_name(f"{BUILD.name}-{name}")
    shutil.rmtree(folder, ignore_errors=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
