"""milgpu's features beside those of each publisher's own pipeline, on tiles of colon tissue.

The pipeline is the library's own processor or transform, its own loader, and its own pooled output. A row's note gives
the least cosine over the tiles: with `crop=True` against the pipeline as it is, and with milgpu's defaults against the
pipeline without its central crop. Tiles are of 256 pixels, so that every model resizes them.

A stand-in has the published architecture and processor, with random weights. It needs `MILGPU_DATA`, the extra
`images`, timm and the Hugging Face Hub. `--task` takes the models whose names contain some text.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.tools import Row, Settings
from milgpu.data import from_images

TILE = 256
TILES = 4
Pipeline = Callable[[list[Image.Image], bool], torch.Tensor]

TRANSFORMERS = (
    "facebook/dinov2-with-registers-small",
    "stand-in/convnext",
    "stand-in/clip",
    "microsoft/swin-tiny-patch4-window7-224",
    "google/siglip-base-patch16-224",
    "google/vit-base-patch16-224",
    "microsoft/resnet-50",
)
TIMM = (
    "timm/vit_small_patch14_reg4_dinov2.lvd142m",
    "timm/convnext_atto.d2_in1k",
    "timm/vit_base_patch32_clip_224.openai",
    "timm/swin_tiny_patch4_window7_224.ms_in1k",
    "timm/resnet18.a1_in1k",
)


def run(settings: Settings) -> Iterator[Row]:
    if "MILGPU_DATA" not in os.environ:
        yield Row("encoders", "", None, None, "not run: it needs MILGPU_DATA")
        return
    paths = sorted(Path(os.environ["MILGPU_DATA"]).glob("colon/images/*"))[:TILES]
    tiles = [Image.open(path).convert("RGB").crop((0, 0, TILE, TILE)) for path in paths]
    for name in (*TRANSFORMERS, *TIMM):
        if settings.task in name:
            with TemporaryDirectory() as scratch:
                yield Row(name, "", None, None, _compare(name, tiles, Path(scratch), settings.device))


def _compare(name: str, tiles: list[Image.Image], scratch: Path, device: str) -> str:
    encoder = _stand_in(name, scratch / "model") if name.startswith("stand-in") else name
    pipeline = _timm(encoder) if name in TIMM else _transformers(encoder)
    image = scratch / "tiles.png"
    Image.fromarray(np.hstack([np.asarray(tile) for tile in tiles])).save(image)
    notes = []
    for crop, words in ((True, "cropped"), (False, "whole")):
        data = from_images(image, scratch / words, encoder=encoder, tile=TILE, min_tissue=0, crop=crop, device=device)
        with torch.no_grad():
            theirs = pipeline(tiles, crop).double()
        cosines = torch.cosine_similarity(torch.as_tensor(np.asarray(data.bags[0])).double(), theirs)
        notes.append(f"{words} {cosines.min():.6f}")
    return ", ".join(notes)


def _transformers(name: str) -> Pipeline:
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name).eval()
    model = getattr(model, "vision_model", model)

    def pipeline(tiles: list[Image.Image], crop: bool) -> torch.Tensor:
        options: dict[str, Any] = {}
        if not crop and getattr(processor, "crop_pct", None):
            options = {"crop_pct": 1.0}
        elif not crop and getattr(processor, "do_center_crop", False):
            options = {"size": {"shortest_edge": processor.crop_size["height"]}}
        output = model(**processor(tiles, return_tensors="pt", **options))
        return output.last_hidden_state[:, 0] if model.config.model_type == "vit" else output.pooler_output.flatten(1)

    return pipeline


def _timm(name: str) -> Pipeline:
    import timm

    file = {"hf_hub_filename": "open_clip_model.safetensors"} if name.endswith(".openai") else None
    model = timm.create_model(name.removeprefix("timm/"), True, pretrained_cfg_overlay=file, num_classes=0).eval()
    stated = timm.data.resolve_model_data_config(model)

    def pipeline(tiles: list[Image.Image], crop: bool) -> torch.Tensor:
        transform = timm.data.create_transform(**stated | ({} if crop else {"crop_pct": 1.0}))
        return model(torch.stack([transform(tile) for tile in tiles]))

    return pipeline


def _stand_in(name: str, folder: Path) -> str:
    """ConvNeXt-T or CLIP ViT-B/32, which are their classes' defaults. Every weight is drawn, the norms' too."""
    import transformers

    torch.manual_seed(0)
    if name.endswith("clip"):
        model, processor = transformers.CLIPModel(transformers.CLIPConfig()), transformers.CLIPImageProcessor()
    else:
        model = transformers.ConvNextForImageClassification(transformers.ConvNextConfig())
        processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 224})
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight) if weight.ndim == 1 else 0
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
