"""`model.checkpoint`: trained weights from a file."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from nnrmt.errors import InputError

_STATE_KEYS = ("state_dict", "model_state_dict", "model")


def checkpoint_path(given: object) -> Path:
    if not (path := Path(str(given)).expanduser()).is_file():
        raise InputError(f"model.checkpoint={given} is not a file: check the path.")
    return path


def load_checkpoint(module: nn.Module, path: Path) -> None:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        state = next((state[k] for k in _STATE_KEYS if isinstance(state.get(k), Mapping)), state)
    except Exception as error:  # the unpickler raises whatever a foreign file leads it to
        remedy = "save it with torch.save(model.state_dict(), path)."
        raise InputError(f"model.checkpoint={path} is not a plain state dict: {remedy}") from error
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:240]
        raise InputError(
            f"model.checkpoint={path} does not fit the model ({cause}): match width and dim to it."
        ) from error
