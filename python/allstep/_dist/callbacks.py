"""Gives the binding and torch.distributed the Python code that they call."""

from allstep import _core
from allstep._dist import description, process_group, rank_zero, spawned, torchmetrics_sync


def _on_join(group: _core.Group) -> None:
    torchmetrics_sync.serve(group)
    description.describe_code(group)


def install() -> None:
    _core.set_callbacks(
        _from_process_group=process_group.from_process_group,
        _init_process_group=process_group.init_process_group,
        _job_variables=spawned.job_variables,
        _on_join=_on_join,
        _on_rank_zero=rank_zero.on_rank_zero,
        _rank_zero_first=rank_zero.RankZeroFirst,
    )
    process_group.register()
