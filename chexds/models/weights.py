"""Tensors on disk: safetensors with a versioned JSON description, so that nothing stored is a pickle."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from chexds.errors import ChexdsError
from chexds.storage import check_version, replacing

FORMAT_VERSION = 1


def save_tensors(path: Path, tensors: Mapping[str, Tensor], description: Mapping[str, Any]) -> None:
    metadata = {"chexds": json.dumps({"format_version": FORMAT_VERSION, **description})}
    # Copies, since safetensors takes neither channels-last nor shared tensors.
    plain = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    with replacing(path) as draft:
        draft.touch()
        usual = draft.stat().st_mode  # safetensors makes its files private, which would lock out the user's group.
        try:
            save_file(plain, draft, metadata)
        except SafetensorError as error:
            raise ChexdsError(f"Cannot write {path}: {error}.") from error
        draft.chmod(usual)


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            description = check_version(path, json.loads((file.metadata() or {}).get("chexds", "{}")), FORMAT_VERSION)
            return {name: file.get_tensor(name) for name in file.keys()}, description  # noqa: SIM118
    except SafetensorError as error:
        raise ChexdsError(f"{path} is damaged ({error}). Restore it, or delete its folder to train anew.") from error
