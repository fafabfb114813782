"""From tiles to features, through a Hugging Face model or a user's module."""

import copy
import inspect
import json
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from milgpu.data.raw.common import optional
from milgpu.runtime.caller import isolated
from milgpu.runtime.device import is_out_of_memory
from milgpu.runtime.errors import InputError
from milgpu.runtime.randomness import Stream

DEFAULT_ENCODER = "facebook/dinov2-small"
LEAST_PIXELS = 64  # along the side of a Hugging Face model's input, by default
REPEATABLE = 1e-2  # the most by which two passes may differ, over the largest feature; half precision needs much
IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}


@dataclass(frozen=True)
class Encoder:
    """A module that takes RGB values from 0 to 1, of shape (tiles, 3, pixels, pixels), on its device."""

    module: nn.Module
    name: str
    pixels: int
    device: torch.device

    @classmethod
    @isolated()
    def of(cls, encoder: Any, tile: int, pixels: int | None, device: torch.device) -> "Encoder":
        """From a model's name or folder, or from a user's module, which is left as it is."""
        if isinstance(encoder, nn.Module):
            return cls(copy.deepcopy(encoder).to(device).eval(), type(encoder).__name__, pixels or tile, device)
        if not isinstance(encoder, str | os.PathLike):
            raise InputError(f"encoder must be a model's name or folder, or a torch module; got {encoder!r}")
        folder = Path(encoder).expanduser()
        with Stream(0).redirected():  # a weight that the file lacks is drawn at random
            module = _Pretrained(str(folder) if folder.is_dir() else str(encoder))
        name = folder.resolve().name if folder.is_dir() else str(encoder)
        return cls(module.to(device).eval(), name, pixels or module.pixels_for(tile), device)

    def checksum(self) -> str:
        """Of its weights, and of a user's module's layers and settings, since some have no weights."""
        layout = "" if isinstance(self.module, _Pretrained) else repr(self.module) + "".join(_settings(self.module))
        checksum = zlib.crc32(layout.encode())
        for tensor in self.module.state_dict().values():
            checksum = zlib.crc32(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data, checksum)
        return f"{checksum:08x}"

    def check(self) -> None:
        """Try it on noise, so that its faults are not blamed on an image."""
        noise = np.random.default_rng(0).integers(256, size=(2, self.pixels, self.pixels, 3), dtype=np.uint8)
        first = self(noise)
        if np.abs(self(noise) - first).max() > REPEATABLE * np.abs(first).max():
            raise InputError("the encoder gives a tile other features each time; turn off its masking or its dropout")

    @isolated()
    @torch.inference_mode()
    def __call__(self, tiles: np.ndarray) -> np.ndarray:
        """Float32 features of shape (tiles, width), from bytes of shape (tiles, pixels, pixels, 3)."""
        try:
            features = self.module(torch.from_numpy(tiles).to(self.device).permute(0, 3, 1, 2).float().div_(255))
        except (RuntimeError, ValueError, MemoryError) as error:
            if isinstance(error, MemoryError) or is_out_of_memory(error):
                raise InputError(f"a batch of {len(tiles)} tiles does not fit in memory; lower batch_size") from error
            reason = " ".join(str(error).split())
            shape = (len(tiles), 3, *tiles.shape[1:3])
            raise InputError(f"the encoder does not take the shape {shape} ({reason}); set pixels") from error
        if not isinstance(features, Tensor) or features.ndim < 2 or len(features) != len(tiles):
            raise InputError("the encoder must give a tensor with a row of features for each tile")
        return features.flatten(1).float().cpu().numpy()


def _settings(module: nn.Module) -> Iterator[str]:
    """The plain attributes of those of its parts that are not torch's own, whose `repr` shows theirs."""
    for part in module.modules():
        if not type(part).__module__.startswith("torch."):
            plain = {name: value for name, value in vars(part).items() if name != "training" and _is_plain(value)}
            yield from map(repr, sorted(plain.items()))


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float)


class _Pretrained(nn.Module):
    """A model of `transformers`. It gives its class token if it has one, and else the mean over its last layer."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        transformers = optional("transformers", "images")
        try:
            model, found = transformers.AutoModel.from_pretrained(
                name, use_safetensors=True, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
            )
            preprocessing = _preprocessing(transformers, name)
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise InputError(
                f"cannot load the encoder {name} ({reason}); it must be a model of transformers, with safetensors "
                "weights and no code of its own, or else give a torch module"
            ) from error
        lacking = [key for key in found["missing_keys"] if "pooler" not in key]
        if lacking:
            raise InputError(f"the encoder {name} lacks {len(lacking)} of its weights, such as {lacking[0]}")
        self.model = getattr(model, "vision_model", model)
        if hasattr(self.model.config, "mask_ratio"):  # a masked autoencoder hides patches even when it is not training
            self.model.config.mask_ratio = 0.0
        if found["missing_keys"]:  # a pooler that was never trained has random weights, and is not used
            self.model.pooler = None
        arguments = inspect.signature(self.model.forward).parameters
        if "pixel_values" not in arguments:
            raise InputError(f"the encoder {name} does not take images")
        self.options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in arguments else {}
        self.has_class_token = any("cls_token" in key or "class_embedding" in key for key in self.model.state_dict())
        self.register_buffer("mean", torch.tensor(preprocessing["image_mean"]).reshape(-1, 1, 1))
        self.register_buffer("deviation", torch.tensor(preprocessing["image_std"]).reshape(-1, 1, 1))

    def pixels_for(self, tile: int) -> int:
        """The tile's own size, or the next that is made of whole patches of the model."""
        patch = getattr(self.model.config, "patch_size", 1)
        patch = patch if isinstance(patch, int) else patch[0]
        return -(-max(tile, LEAST_PIXELS) // patch) * patch

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.model(pixel_values=(x - self.mean) / self.deviation, **self.options).last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if self.has_class_token else hidden.mean(1)


def _preprocessing(transformers: Any, name: str) -> dict[str, Any]:
    """The model's `image_mean` and `image_std`; those of ImageNet if it states none."""
    path = transformers.utils.cached_file(name, "preprocessor_config.json", _raise_exceptions_for_missing_entries=False)
    stated = json.loads(Path(path).read_text("utf-8")) if path else {}
    if stated.get("do_normalize") is False:
        return {"image_mean": 0.0, "image_std": 1.0}
    return {key: stated.get(key) or usual for key, usual in IMAGENET.items()}
