"""What a finished job's output folder says of its model."""

import json
from pathlib import Path
from typing import Any

from allstep import _core
from allstep._trainer.user_code import Key


class FinishedJob(_core.FinishedJob):
    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().absolute()
        super().__init__(self.folder)
        self.config: dict[str, Any] = json.loads(self.config_json())  # By dotted keys.
        self.signature: dict[str, Any] = json.loads(self.signature_json())  # Empty for a task.

    def key(self, name: str) -> Key:
        """A key that may name a file, with the folder in which that file is now."""
        value = self.config[name]
        file = Path(value.rpartition(":")[0] or value).expanduser()
        # By default the output is in runs/NAME beside the config, and they are often moved as one.
        folders = [self.folder.parent.parent, self.folder.parent]
        if recorded := self.folders().get(name):
            folders.insert(0, recorded)
        folder = next((it for it in folders if (it / file).exists()), folders[0])
        return Key(name, value, str(self.folder / "model.job.toml"), folder)

    def label_scale(self) -> tuple[float, float] | None:
        """The mean and spread by which a table's label was scaled for training."""
        scale = self.signature.get("label_mean", 0.0), self.signature.get("label_std", 1.0)
        return None if scale == (0, 1) else scale

    def input_scale(self) -> tuple[list[float], list[float]]:
        """data.mean and data.std, with what "auto" came to. Either may be empty."""
        mean, std = (
            self.signature.get(name) or self.config.get(f"data.{name}", [])
            for name in ("mean", "std")
        )
        return mean, std
