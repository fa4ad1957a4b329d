from typing import SupportsFloat

from torch import Tensor

from allstep import _core
from allstep._util.arguments import require_group


class Metrics(_core.Metrics):
    """Weighted means over batches and ranks, such as the training loss of an epoch.

    Args:
        group: The ranks whose figures are joined.
    """

    def __init__(self, group: _core.Group | None = None) -> None:
        require_group(group, "Metrics(group)")
        super().__init__(group)

    def add(
        self, name: str, mean: Tensor | SupportsFloat | None, weight: SupportsFloat | None = None
    ) -> None:
        """Adds one batch's figure. The call is not collective, and does not wait for a GPU.

        Args:
            name: What `compute()` calls the figure. The ranks may add different names.
            mean: The figure's mean over this rank's share. With a weight of 0 it is ignored, and
                may be None.
            weight: What the mean was taken over, such as the share's number of samples. It is
                required.
        """
        if not isinstance(name, str) or weight is None:
            raise TypeError(
                "write metrics.add(name, mean, weight), where the weight is what the mean was "
                "taken over on this rank, such as len(batch)"
            )
        if mean is None and float(weight) == 0:
            mean = 0.0
        # isinstance() of a protocol would take longer than all the rest.
        if mean is None or not hasattr(mean, "__float__"):
            raise TypeError(f"metric {name} needs a number or a tensor, not {type(mean).__name__}")
        self._add(name, mean if isinstance(mean, Tensor) else float(mean), float(weight))
