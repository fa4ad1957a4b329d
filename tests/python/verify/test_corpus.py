"""`allstep verify` on right and wrong scripts.

Only a few of them run unless ALLSTEP_VERIFY_CORPUS is `all`, or `cold`, which also has each worker
import torch by itself.
"""

import ast
import os
import re
from pathlib import Path

import pytest
from support.programs import ALLSTEP, run, warm_start

HERE = Path(__file__).parent
EXTENT = os.environ.get("ALLSTEP_VERIFY_CORPUS")
EXIT_CODES = {"right": 0, "mistakes": 1, "unclear": 2}
QUICK = {
    "accumulation_with_noise",
    "autocast",
    "counter_in_a_buffer",
    "counter_of_samples_in_forward",
    "dropout_and_clipping",
    "gan",
    "learning_rate_times_the_ranks",
    "negatives_from_the_batch",
    "noise_from_numpy",
    "padded_transformer",
    "padding_in_a_mean_of_forward",
    "sparse_embedding",
    "unseeded",
    "without_a_replica",
}
CASES = {
    f"{kind}.{node.name}": ast.get_docstring(node) or "equal one process"
    for kind in EXIT_CODES
    for node in ast.parse((HERE / f"{kind}.py").read_text()).body
    if isinstance(node, ast.FunctionDef) and (EXTENT or node.name in QUICK)
}


@pytest.fixture(scope="module")
def program():
    if EXTENT == "cold":
        yield [HERE / "corpus.py"]
        return
    modules = ["torch._dynamo"]
    if EXTENT:
        modules += ["accelerate", "lightning", "transformers.trainer"]
    with warm_start(*modules) as warm:
        yield [*warm, HERE / "corpus.py"]


@pytest.mark.parametrize("case", CASES)
def test_the_verdict_and_its_reason(program, case):
    expected = EXIT_CODES[case.split(".")[0]]
    report = run(ALLSTEP, "verify", "-n", 2, *program, case, expect=expected, deadline=300).stdout
    assert re.search(CASES[case].replace(" .* ", ".*"), report, re.DOTALL), report
