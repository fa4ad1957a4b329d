from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from allstep import _core

_STOCK = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class SyncBatchNorm(_BatchNorm):
    """BatchNorm1d, 2d or 3d over the samples of all ranks, with the same arguments and state.

    In training mode forward is collective, and so is its backward: a rank without samples runs
    both on an empty batch, with a weight of 0, and does not skip.
    """

    def __init__(self, group: _core.Group, num_features: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(num_features, *args, **kwargs)
        self.group = group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected [batch, channels, ...], not {list(input.shape)}")

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        momentum = 0.0
        running: tuple[Tensor | None, Tensor | None] = (None, None)
        if self.track_running_stats and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            momentum = (
                1 / float(self.num_batches_tracked) if self.momentum is None else self.momentum
            )
            running = (self.running_mean, self.running_var)
        return _core.sync_batch_norm(
            self.group, input, self.weight, self.bias, *running, momentum, self.eps
        )

    @classmethod
    def convert(cls, group: _core.Group, module: nn.Module) -> nn.Module:
        """Replaces the stock batch norms in `module`, keeping their tensors, and returns it."""
        if type(module) not in _STOCK:
            for name, child in module._modules.items():
                if child is not None:
                    module._modules[name] = cls.convert(group, child)
            return module
        assert isinstance(module, _BatchNorm)
        norm = cls(
            group,
            module.num_features,
            module.eps,
            module.momentum,
            module.affine,
            module.track_running_stats,
        )
        norm._parameters.update(module._parameters)
        norm._buffers.update(module._buffers)
        return norm.train(module.training)
