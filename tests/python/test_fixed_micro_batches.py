"""With a micro_batch_size, dropout, padding and BatchNorm do not depend on the ranks."""

import torch
from support.programs import ALLSTEP, run

from python import fixed_micro_batches as job


def largest_difference(one, other):
    one, other = torch.load(one), torch.load(other)
    assert one.keys() == other.keys()
    return torch.stack([(one[name] - other[name]).abs().max().double() for name in one]).max()


def test_any_ranks_give_one_model_also_through_a_resume_and_a_kill(tmp_path):
    run(
        ALLSTEP,
        "run",
        "-n",
        4,
        "--min-ranks",
        1,
        job.__file__,
        tmp_path,
        deadline=800,
    )
    for file in (f"{name}.pt" for name in job.MODELS):
        for ranks in "2", "3", "4", "resumed", "killed":
            difference = largest_difference(tmp_path / "1" / file, tmp_path / ranks / file)
            print(f"{file}, {ranks}: {difference:.1e}")
            assert difference < 1e-9, (file, ranks)
    counts = [v for k, v in torch.load(tmp_path / "4/resnet.pt").items() if "num_batches" in k]
    assert counts and all(count == job.STEPS for count in counts)
    assert largest_difference(tmp_path / "whole 1/lstm.pt", tmp_path / "whole 3/lstm.pt") > 1e-6
