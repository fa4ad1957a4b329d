"""What the adapters decide without training: the frameworks' versions, and the split of a batch."""

import ast
import collections
import sys
import types
from pathlib import Path

import pytest
import torch
import transformers
from allstep._integrations import private_names
from allstep._integrations.adapted_loader import FrameworkSplit
from allstep._integrations.formulas import Formulas, evaluate, terms_of
from support.hardware import launch
from support.programs import run
from torch.utils.data import DataLoader

PACKAGE = Path(__file__).parents[3] / "python" / "allstep"
ADAPTERS = {
    "lightning": (["_integrations/lightning_*.py"], private_names.LIGHTNING),
    "accelerate": (["accelerate.py", "_integrations/accelerate_*.py"], private_names.ACCELERATE),
    "transformers": (["transformers.py"], private_names.TRANSFORMERS),
}
# These belong to torch, torchmetrics or Python, or are looked up with a default.
NOT_THE_FRAMEWORKS = {
    *("_getframe", "_index_sampler", "_num_yielded", "_dataset", "_num_samples"),
    *("_copy_state_dict", "_forward_cache", "_input_metadata"),
}


def nodes_in(files):
    return [node for file in files for node in ast.walk(ast.parse(file.read_text()))]


def private_attributes(nodes, kind):
    names = {it.attr for it in nodes if isinstance(it, ast.Attribute) and type(it.ctx) is kind}
    return {name for name in names if name.startswith("_") and not name.startswith("__")}


@pytest.mark.parametrize("name", ADAPTERS)
def test_every_private_name_that_an_adapter_reads_is_listed(name):
    patterns, listed = ADAPTERS[name]
    everything = nodes_in([*PACKAGE.rglob("*.py"), PACKAGE / "_core.pyi"])
    own = private_attributes(everything, ast.Store)
    own |= {it.name for it in everything if isinstance(it, ast.FunctionDef)}
    own |= {it.id for it in everything if isinstance(it, ast.Name) and type(it.ctx) is ast.Store}
    nodes = nodes_in(file for pattern in patterns for file in PACKAGE.glob(pattern))
    foreign = private_attributes(nodes, ast.Load) - own - NOT_THE_FRAMEWORKS
    assert foreign
    assert foreign - set(" ".join(listed.values()).split()) == set()


def test_every_method_of_the_trainer_that_is_overridden_is_listed():
    from allstep.transformers import Trainer

    overridden = {name for name in vars(Trainer) if hasattr(transformers.Trainer, name)}
    listed = private_names.TRANSFORMERS["trainer:Trainer"].split()
    assert {name for name in overridden if not name.startswith("__")} <= set(listed)


def test_a_version_that_lacks_a_name_is_refused_at_import(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "get_resumed_dataloader")
    monkeypatch.delitem(sys.modules, "allstep.transformers", raising=False)
    message = f"transformers {transformers.__version__}, which lacks Trainer.get_resumed_dataloader"
    with pytest.raises(ImportError, match=message):
        import allstep.transformers  # noqa: F401


@pytest.mark.parametrize("ranks", [2, 3, 7, 8, 24])
@pytest.mark.parametrize("batch", [1, 2, 5])
def test_every_rank_gets_samples_and_each_sample_counts_once(ranks, batch):
    groups = [types.SimpleNamespace(rank=rank, size=ranks) for rank in range(ranks)]
    loader = DataLoader(range(1), batch)
    splits = [FrameworkSplit(types.SimpleNamespace(group=group), loader) for group in groups]
    for size in range(1, ranks * batch + 1):
        shares = [split.positions(size) for split in splits]
        assert all(1 <= len(share) <= batch for share in shares)
        is_filler = [
            split.local_batch(types.SimpleNamespace(size=len(share), total=size)).is_filler
            for split, share in zip(splits, shares, strict=True)
        ]
        counted = [
            at for share, it in zip(shares, is_filler, strict=True) if not it for at in share
        ]
        assert counted == [*range(size)]
        if size <= batch:
            assert len(set(collections.Counter(shares).values())) == 1


def test_a_formula_is_followed_until_it_grows_too_large():
    with Formulas(rows=3) as formulas:
        roots = [square := torch.ones(3).mean()]
        for _ in range(60):
            roots.append((roots[-1] + square / roots[-1]) / 2)
    formula = formulas.of(roots[1])
    assert evaluate(formula, (torch.tensor(9.0) for _ in terms_of(formula))) == 5
    assert all(len([*terms_of(formulas.of(root))]) < 512 for root in roots)


def test_min_ranks_is_refused_at_the_start():
    command = launch(2, sys.executable, "-c", "from allstep.accelerate import *; Accelerator()")
    result = run(*command[:2], "--min-ranks=1", *command[2:], expect=None)
    assert result.returncode != 0
    assert "--min-ranks does not work with it" in result.stderr
