"""What a job with --min-ranks learns of an object that it tracks, to compare joiners by it."""

from collections.abc import Sized
from typing import Any

from torch import nn
from torch.utils import data

from allstep import _core
from allstep._data import compare, sources
from allstep._data.batch import digest
from allstep._data.fetch import Fetcher, Request, Share
from allstep._data.loader import DataLoader
from allstep._data.sampler import DistributedSampler
from allstep._dist.description import describe_layers
from allstep._replica.replica import Replica


def describe_tracked(group: _core.Group, name: str, state: Any) -> None:
    if isinstance(state, Replica):
        describe_layers(group, name, state.module)
    elif isinstance(state, nn.Module):
        describe_layers(group, name, state)
    elif isinstance(state, DataLoader):
        if isinstance(state._reader.source, sources.OwnStream):
            raise _core.Error(
                f"\"{name}\" reads a stream of each rank's own, and what is left of a lost rank's "
                "could not pass to the others. With --min-ranks, give all ranks the same stream "
                "and split_stream=True"
            )
        _describe_data(group, name, state._plain)
    elif isinstance(state, DistributedSampler) and state._dataset is not None:
        # The user's loader is unknown, and its data set may be meant to be opened in workers only.
        apart = data.DataLoader(state._dataset, num_workers=1, multiprocessing_context="fork")
        _describe_data(group, name, apart)


def _describe_data(group: _core.Group, name: str, loader: data.DataLoader[Any]) -> None:
    dataset = loader.dataset
    if sources.is_stream(loader) or compare.may_differ(dataset) or not isinstance(dataset, Sized):
        return
    subject = f'the data of "{name}"'
    group._describe({subject: f"{len(dataset)} samples"})
    if (chosen := getattr(loader.sampler, "indices", None)) is not None:
        group._describe({f"the checksum of the indices into {subject}": f"{digest(chosen):08x}"})
    if len(dataset) == 0:
        return
    request = Request([], [], 0, 0, Share(0), compare.Probe(compare.spread_indices(len(dataset))))
    ((share, _),) = Fetcher(loader).fetch([request], seed=0)
    assert share.probed is not None
    compare.describe_samples(group, subject, share.probed[1])
