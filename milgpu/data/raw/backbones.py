"""The networks behind encoders: models of `transformers` and of timm, and users' modules, behind one interface.

Each has a recipe, which says how a tile is prepared for it, and how its output becomes one row of features.
"""

import inspect
import math
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from milgpu.core.rules import one_of
from milgpu.data.raw.common import optional
from milgpu.data.raw.hub import ModelFiles, import_timm, reason_of
from milgpu.runtime.errors import InputError, listed

POOLINGS = ("cls", "mean", "cls+mean", "projection", "flatten")
TIMM_CROP = 0.875  # the share of an image's side that timm keeps, unless a model states another
CONVNEXT_UNCROPPED = 384  # the size from which ConvNeXt's processor ignores its `crop_pct`
Channels = tuple[float, ...]

LEAST_PIXELS = 64  # along the side of a model of transformers that runs at the tile's own size
DINOV2_SMALL = {"model_type": "dinov2", "hidden_size": 384, "image_size": 518}
LEADING_TOKENS = ("cls_token", "class_embedding", "distillation_token", "register_tokens")

# Weights that features do not depend on: those of training alone, of text, and tables that a model computes itself.
NEEDLESS = re.compile(
    r"(^|\.)(pooler|text_model|text_projection|logit_scale|logit_bias)(\.|$)"
    r"|(mask_token|num_batches_tracked|position_ids|relative_position_index|relative_coords_table|attn_mask)$"
)
HEADS = re.compile(r"^(\w*(classifier|head|decoder|predictor|projection)\w*|fc|last_linear)(\.|$)")

# What these models need beside their config.json. They are known by the last part of their name or folder.
_SWIGLU = {"mlp_layer": "SwiGLUPacked", "act_layer": "SiLU"}
_LAYER_SCALE = {"init_values": 1e-5}
_UNI2 = {"embed_dim": 1536, "depth": 24, "num_heads": 24, "mlp_ratio": 5.33334, "reg_tokens": 8, "no_embed_class": True}
CARD_ARGUMENTS: dict[str, dict[str, Any]] = {
    "uni": _LAYER_SCALE | {"dynamic_img_size": True},
    "uni2-h": _LAYER_SCALE | _SWIGLU | _UNI2 | {"img_size": 224, "patch_size": 14, "dynamic_img_size": True},
    "virchow": _SWIGLU,
    "virchow2": _SWIGLU,
    "h-optimus-0": _LAYER_SCALE | {"img_size": 224},
    "h-optimus-1": _LAYER_SCALE | {"img_size": 224},
}


@dataclass(frozen=True)
class Recipe:
    """What a publisher or a user states about an encoder. None is a part that they do not state.

    Attributes
    ----------
    mean, std : tuple of three floats
        The encoder gets `(x - mean) / std`, where `x` is red, green and blue from 0 to 1.
    pixels : int
        The side of the encoder's input.
    margins : tuple of two floats
        What the publisher crops from an image before and after its middle, as shares of `pixels`.
    interpolation : str
        The name of one of Pillow's filters.
    pooling : str
        One of `POOLINGS`. None is the model's own.
    bgr : bool
        Whether the encoder takes blue first.
    """

    mean: Channels | None = None
    std: Channels | None = None
    pixels: int | None = None
    margins: tuple[float, float] | None = None
    interpolation: str | None = None
    pooling: str | None = None
    bgr: bool | None = None

    def __or__(self, fallback: "Recipe") -> "Recipe":
        """This recipe, with the parts that it does not state taken from another."""
        unstated = [field.name for field in fields(self) if getattr(self, field.name) is None]
        return replace(self, **{name: getattr(fallback, name) for name in unstated})

    @classmethod
    def of_user(cls, mean: Any, std: Any, pixels: int | None, pooling: str | None) -> "Recipe":
        """From the options of `extract_images`."""
        one_of(None, *POOLINGS).check("pooling", pooling)
        recipe = cls(_channels("mean", mean), _channels("std", std), pixels, pooling=pooling)
        if recipe.mean and max(recipe.mean) > 1:
            raise InputError(f"mean and std are for colours from 0 to 1, so divide them by 255; got mean={mean!r}")
        return recipe

    @classmethod
    def of_timm(cls, stated: Mapping[str, Any]) -> "Recipe":
        """From timm's `pretrained_cfg`."""
        pixels = _side(stated.get("input_size"))
        rim = int(pixels / (stated.get("crop_pct") or TIMM_CROP)) - pixels if pixels else 0
        return cls(
            _channels("the encoder's mean", stated.get("mean")),
            _channels("the encoder's std", stated.get("std")),
            pixels,
            _margins(round(rim / 2), rim, pixels),
            _interpolation(stated.get("interpolation")),
        )

    @classmethod
    def of_processor(cls, stated: Mapping[str, Any]) -> "Recipe":
        """From the settings of an image processor of `transformers`."""
        is_normalised = stated.get("do_normalize") is not False
        mean = _channels("the encoder's image_mean", stated.get("image_mean") if is_normalised else 0)
        std = _channels("the encoder's image_std", stated.get("image_std") if is_normalised else 1)
        if mean and std:
            # The processor's other steps are linear too, so they are folded into the mean and the deviation.
            white = 255 * (stated.get("rescale_factor") or 1 / 255) if stated.get("do_rescale") is not False else 255
            white = 1 if math.isclose(white, 1, rel_tol=1e-6) else white
            mean = tuple((value + bool(stated.get("rescale_offset"))) / white for value in mean)
            divisions = 2 if stated.get("include_top") else 1  # EfficientNet divides by the deviation twice
            std = tuple(value**divisions / white for value in std)
        size = _side(stated.get("size")) if stated.get("do_resize") is not False else None
        crop = _side(stated.get("crop_size")) if stated.get("do_center_crop") is not False else None
        if size and not crop and stated.get("crop_pct") and size < CONVNEXT_UNCROPPED:
            size, crop = int(size / stated["crop_pct"]), size
        rim = size - crop if size and crop else 0
        margins = _margins(rim // 2, rim, crop or size)
        interpolation = _interpolation(stated.get("resample"))
        return cls(mean, std, crop or size, margins, interpolation, bgr=stated.get("do_flip_channel_order"))


CARD_RECIPES = {
    "virchow": Recipe(pooling="cls+mean"),
    "virchow2": Recipe(pooling="cls+mean"),
    "prov-gigapath": Recipe(margins=(16 / 224, 16 / 224)),
}


def _channels(name: str, value: Any) -> Channels | None:
    """A value for each of red, green and blue, from one number or three."""
    if value is None:
        return None
    kind = "positive number" if name.endswith("std") else "number"
    problem = InputError(f"{name} must be a {kind}, or a list of three for red, green and blue; got {value!r}")
    try:
        values = np.broadcast_to(np.asarray(value, float).ravel(), 3)
    except (TypeError, ValueError) as error:
        raise problem from error
    if not np.isfinite(values).all() or (name.endswith("std") and values.min() <= 0):
        raise problem
    return tuple(values.tolist())


def _side(size: Any) -> int | None:
    """Publishers write a size as a number, as a shape, or as a mapping."""
    if isinstance(size, Mapping):
        size = size.get("height") or size.get("shortest_edge") or size.get("longest_edge")
    if isinstance(size, list | tuple):
        size = size[-1]
    return int(size) if size else None


def _margins(before: int, rim: int, pixels: int | None) -> tuple[float, float] | None:
    """The two libraries round differently where the `rim` that they crop is an odd number of pixels."""
    return (max(before, 0) / pixels, max(rim - before, 0) / pixels) if pixels else None


def _interpolation(stated: int | str | None) -> str | None:
    """`transformers` writes Pillow's number for a filter, and timm its name."""
    for known in Image.Resampling:
        if stated in (known.value, known.name.lower()):
            return known.name.lower()
    return None


class Backbone(nn.Module):
    """A network that takes normalised pixels. This base class is for a user's module that states nothing of itself.

    Attributes
    ----------
    model : torch module
    recipe : Recipe
        As far as its publisher states it.
    leading : int or None
        How many class and register tokens come before those of the patches; None if that is not known.
    is_channels_last : bool
        Whether a map of its features has the shape (tiles, height, width, channels).
    arguments : str
        What the user passed to its constructor, which its weights need not show.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.recipe = Recipe(mean=(0.0,) * 3, std=(1.0,) * 3)
        self.leading: int | None = getattr(model, "num_prefix_tokens", None)
        self.is_channels_last = getattr(model, "output_fmt", None) == "NHWC"
        self.arguments = ""

    def prepare(self, tile: int, recipe: Recipe) -> int:
        """Make it ready to follow a recipe, and give the side of its input."""
        if recipe.pooling == "projection":
            raise InputError("pooling=projection is for a CLIP model of transformers; leave it out")
        return recipe.pixels or tile

    def forward(self, x: Tensor) -> tuple[Any, Any]:
        """Its last layer, as tokens or as a map, and its own pooled output, which is None if it has none."""
        output = self.model(x)
        if not isinstance(output, Tensor) or output.ndim < 2 or len(output) != len(x):
            raise InputError("the encoder must give a tensor with a row of features for each tile")
        is_row = sum(length > 1 for length in output.shape[1:]) <= 1
        is_picture = output.ndim == 4 and output.shape[1] <= 3
        return output, output if is_row or is_picture else None


class TimmBackbone(Backbone):
    """A model of timm, or another module that states its recipe in `pretrained_cfg` as timm's do."""

    def __init__(self, model: Any, stated: Mapping[str, Any], name: str, is_users: bool) -> None:
        super().__init__(model)
        # A model may have been built for another size than its `pretrained_cfg` states.
        size = getattr(getattr(model, "patch_embed", None), "img_size", None)
        self.built_for = size[0] if isinstance(size, tuple) and not getattr(model, "dynamic_img_size", False) else None
        self.recipe = Recipe(pixels=self.built_for) | CARD_RECIPES.get(_card(name), Recipe()) | Recipe.of_timm(stated)
        self.has_two_halves = hasattr(model, "forward_features") and hasattr(model, "forward_head")
        # A user may have replaced a module's head or its `forward`, so it is called whole unless it classifies.
        self.is_called_whole = is_users and not _has_classifier(model)
        self.pools_itself = True

    def prepare(self, tile: int, recipe: Recipe) -> int:
        pixels = super().prepare(tile, recipe)
        self.pools_itself = recipe.pooling in (None, "flatten")
        if self.built_for not in (None, pixels) and hasattr(self.model, "set_input_size"):
            self.model.set_input_size(img_size=(pixels, pixels))  # type: ignore[operator]
        return pixels

    def forward(self, x: Tensor) -> tuple[Any, Any]:
        model: Any = self.model
        if not self.has_two_halves or (self.pools_itself and self.is_called_whole):
            return super().forward(x)
        hidden = model.forward_features(x)
        pooled = model.forward_head(hidden, pre_logits=True) if self.pools_itself else None
        return hidden, pooled if pooled is not None and pooled.ndim == 2 else None


def _has_classifier(model: Any) -> bool:
    """Whether it still ends in the layer that timm gave it for its classes."""
    head = model.get_classifier() if getattr(model, "num_classes", 0) and hasattr(model, "get_classifier") else None
    head = head[0] if isinstance(head, tuple) else head  # a distilled model has two
    return isinstance(head, nn.Linear | nn.Conv2d) and len(head.weight) == model.num_classes


class TransformersBackbone(Backbone):
    """A model of `transformers`, or its image tower."""

    def __init__(self, whole: Any, files: ModelFiles | None, name: str) -> None:
        model = getattr(whole, "vision_model", whole.base_model)
        super().__init__(model)
        arguments = inspect.signature(model.forward).parameters
        if "pixel_values" not in arguments:
            raise InputError(f"the encoder {name} does not take images")
        self.config = model.config
        if hasattr(self.config, "mask_ratio"):  # a masked autoencoder hides patches even when it is not training
            self.config.mask_ratio = 0.0
        self.options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in arguments else {}
        tokens = [weight for key, weight in model.named_parameters() if key.endswith(LEADING_TOKENS)]
        self.leading = sum(weight.numel() // weight.shape[-1] for weight in tokens)
        # ViT's pooler is a dense layer that its publishers do not train or use. They take the class token.
        self.has_pooler = not hasattr(getattr(model, "pooler", None), "dense")
        self.spare = {"projection": getattr(whole, "visual_projection", None)}  # no part of it until it is asked for
        self.projection: nn.Module = nn.Identity()
        self.recipe = self._stated(files)

    def _stated(self, files: ModelFiles | None) -> Recipe:
        recipe = Recipe()
        if files is not None:
            nested = files.settings("processor_config.json").get("image_processor")
            recipe = Recipe.of_processor(nested or files.settings("preprocessor_config.json"))
        if recipe.pixels and self.config.model_type == "vit":
            recipe |= Recipe(interpolation="bilinear")  # its processor's default, which old files leave out
        recipe |= Recipe.of_timm(getattr(self.config, "pretrained_cfg", None) or {})
        size = getattr(self.config, "image_size", None) if self.options else None  # that of its position embeddings
        recipe |= Recipe(pixels=size if isinstance(size, int) else None)
        if all(getattr(self.config, key, None) == value for key, value in DINOV2_SMALL.items()):
            # The default encoder learnt from crops of several sizes, and takes a tile at the tile's own.
            return replace(recipe, pixels=None)
        return recipe

    def prepare(self, tile: int, recipe: Recipe) -> int:
        if recipe.pooling == "projection":
            if self.spare["projection"] is None:
                return super().prepare(tile, recipe)
            self.projection = self.spare["projection"]
        patch = getattr(self.config, "patch_size", 1)
        patch = patch if isinstance(patch, int) else patch[0]
        return recipe.pixels or -(-max(tile, LEAST_PIXELS) // patch) * patch

    def forward(self, x: Tensor) -> tuple[Any, Any]:
        output = self.model(pixel_values=x, **self.options)
        if not hasattr(output, "last_hidden_state"):
            raise InputError(
                "the encoder gives no last_hidden_state; wrap it in a module that gives a row for each tile"
            )
        pooled = getattr(output, "pooler_output", None) if self.has_pooler else None
        if pooled is None:
            return output.last_hidden_state, plainly_pooled(output.last_hidden_state, bool(self.leading))
        return output.last_hidden_state, self.projection(pooled.flatten(1))


def plainly_pooled(hidden: Tensor, has_class_token: bool) -> Tensor:
    """The class token of a last layer if it has one, and else its mean."""
    if hidden.ndim == 4:
        return hidden.mean((2, 3))
    return hidden[:, 0] if has_class_token else hidden.mean(1)


def backbone_of(module: Any) -> Backbone:
    """The backbone of a user's module, with the recipe that the module carries or points to."""
    stated = getattr(module, "pretrained_cfg", None) or getattr(module, "default_cfg", None)
    if stated:
        stated = stated if isinstance(stated, Mapping) else vars(stated)
        return TimmBackbone(module, stated, stated.get("hf_hub_id") or "", is_users=True)
    transformers = sys.modules.get("transformers")
    is_theirs = transformers is not None and isinstance(module, transformers.PreTrainedModel)
    if not is_theirs or "pixel_values" not in inspect.signature(module.forward).parameters:
        return Backbone(module)
    name = module.name_or_path
    return TransformersBackbone(module, ModelFiles.find(name) if name else None, name)


def load_backbone(files: ModelFiles, arguments: Mapping[str, Any]) -> Backbone:
    """A published model with all its weights. None of its own code is run, and nothing is unpickled."""
    config = files.settings("config.json")
    try:
        if "architecture" in config and config.get("model_type") in (None, "timm_wrapper"):
            return _load_timm(files, config, arguments)
        if arguments:
            raise InputError(f"encoder_args is for timm's models, and {files.name} is not one; leave it out")
        return _load_transformers(files, config)
    except SafetensorError as error:
        raise InputError(
            f"cannot load the encoder {files.name}, whose weights are damaged ({reason_of(error)}); delete them from "
            f"{files.folder}, and download them again"
        ) from error


def _load_transformers(files: ModelFiles, config: dict[str, Any]) -> Backbone:
    transformers = optional("transformers", "images")
    source = files.folder if files.is_local else files.name
    call = f"transformers.AutoModel.from_pretrained('{source}'"
    own_code = f"if you trust it, give the module {call}, trust_remote_code=True) as the encoder"
    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        if "auto_map" in config:
            raise InputError(
                f"the encoder {files.name} needs remote code, but milgpu runs no code of its own; {own_code}"
            )
        raise InputError(
            f"the encoder {files.name} is not a model of timm, and transformers {transformers.__version__} does not "
            f"know its model_type, {config.get('model_type')}; upgrade transformers, or give a torch module"
        )
    _safetensors(files, f"{call})")
    try:
        with _quiet(transformers):
            whole, found = transformers.AutoModel.from_pretrained(
                files.folder,
                use_safetensors=True,
                trust_remote_code=False,
                local_files_only=True,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,  # they are refused below, by name
                output_loading_info=True,
            )
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise InputError(f"cannot load the encoder {files.name} ({reason_of(error)}); give a torch module") from error
    misshapen = [key if isinstance(key, str) else key[0] for key in found["mismatched_keys"]]
    if misfit := _misfit(found["missing_keys"], found["unexpected_keys"], misshapen):
        remedy = f"it has remote code, and {own_code}" if "auto_map" in config else "correct its config.json"
        raise InputError(f"the encoder {files.name} {misfit}; {remedy}")
    backbone = TransformersBackbone(whole, files, files.name)
    if any("pooler" in key for key in found["missing_keys"]):  # it was never trained, and has random weights
        backbone.model.pooler = None  # type: ignore[assignment]
    return backbone


@contextmanager
def _quiet(transformers: ModuleType) -> Iterator[None]:
    """Leave out its table of unused weights, which `_misfit` judges."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _load_timm(files: ModelFiles, config: dict[str, Any], given: Mapping[str, Any]) -> Backbone:
    timm = import_timm(files.name)
    card = CARD_ARGUMENTS.get(_card(files.name), {})
    source = f"local-dir:{files.folder}" if files.is_local else f"hf-hub:{files.name}"
    written = "".join(f", {key}={_as_code(key, value)}" for key, value in (card | dict(given)).items())
    paths = _safetensors(files, f"timm.create_model('{source}', pretrained=True{written})")
    arguments = card | (config.get("model_args") or {}) | dict(given)
    stated = config.get("pretrained_cfg") or config
    size = {key: stated[key] for key in ("input_size", "fixed_input_size") if key in stated}  # timm builds for it
    model = _build(timm, config["architecture"], arguments | {"pretrained_cfg": size}, files.name)
    weights = {key.removeprefix("timm_model."): value for path in paths for key, value in load_file(path).items()}
    _fill(model, weights, given, files.name)
    backbone = TimmBackbone(model, stated, files.name, is_users=False)
    changed = {key: value for key, value in given.items() if card.get(key) != _layer_name(key, value)}
    backbone.arguments = "".join(f"{key}={_layer_name(key, changed[key])} " for key in sorted(changed))
    return backbone


def _card(name: str) -> str:
    return name.partition("@")[0].rpartition("/")[2].lower()


def _layer_name(key: str, value: Any) -> Any:
    """The bare name of a layer, which may be given as a class or by its full name. Other arguments stay as they are."""
    if not key.endswith("_layer"):
        return value
    name = getattr(getattr(value, "func", value), "__name__", str(value)).rpartition(".")[2]
    return "SwiGLUPacked" if name == "GluMlp" and hasattr(value, "func") else name


def _as_code(key: str, value: Any) -> str:
    name = _layer_name(key, value)
    if not key.endswith("_layer"):
        return repr(value)
    return f"torch.nn.{name}" if hasattr(nn, name) else f"timm.layers.{name}"


def _build(timm: ModuleType, architecture: str, arguments: dict[str, Any], name: str) -> nn.Module:
    """A model of timm with random weights, and no classifier."""
    if not timm.is_model(architecture) or ":" in architecture:
        raise InputError(
            f"timm {timm.__version__} does not know the architecture {architecture} of the encoder {name}; upgrade "
            "timm, or give a torch module"
        )
    if "SwiGLU" in _layer_name("mlp_layer", arguments.get("mlp_layer")) and "act_layer" not in arguments:
        # No weight shows the activation, and timm would take GELU.
        raise InputError("encoder_args gives SwiGLU without its activation; add act_layer, which is usually SiLU")
    built = {}
    for key, value in arguments.items():
        layer = _layer_name(key, value)
        # timm looks up names in lower case by itself.
        is_named_layer = key.endswith("_layer") and isinstance(value, str) and not layer.islower()
        built[key] = getattr(nn, layer, getattr(timm.layers, layer, value)) if is_named_layer else value
    try:
        return timm.create_model(architecture, **built | {"num_classes": 0, "pretrained": False, "checkpoint_path": ""})
    except (TypeError, ValueError, KeyError, AssertionError, RuntimeError) as error:
        raise InputError(f"timm cannot build the encoder {name} ({reason_of(error)}); correct encoder_args") from error


def _fill(model: nn.Module, weights: dict[str, Tensor], given: Mapping[str, Any], name: str) -> None:
    """Load weights into a model of timm, or refuse them. timm's own loader would reshape or drop those that misfit."""
    own = model.state_dict()

    def misshapen() -> list[str]:
        return [key for key in own if key in weights and weights[key].shape != own[key].shape]

    def misfit() -> str:
        return _misfit(own.keys() - weights.keys(), weights.keys() - own.keys(), misshapen())

    # A file may name its weights as their first publisher did, and the architecture's module then translates them.
    translate = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
    if misfit() and translate and set(misshapen()) <= ({"pos_embed"} if "img_size" in given else set()):
        with suppress(RuntimeError, KeyError):  # they are not what it translates, and the misfit is reported below
            weights = translate(weights, model)
    if problem := misfit():
        shown = {key: _layer_name(key, value) for key, value in given.items()} | _arguments_shown(weights, model)
        example = ",".join(f"{key}:{value}" for key, value in shown.items()) or "NAME:VALUE"
        raise InputError(
            f"the encoder {name} {problem}; give encoder_args all the arguments that its model card passes to "
            f"timm.create_model, as in 'source.encoder_args={{{example}}}'"
        )
    model.load_state_dict({key: weights[key] for key in own.keys() & weights.keys()}, strict=False)


def _arguments_shown(weights: dict[str, Tensor], model: nn.Module) -> dict[str, Any]:
    """Those arguments of timm's vision transformer that the weights give away."""
    shown: dict[str, Any] = {}
    if any(key.endswith("ls1.gamma") for key in weights):
        shown["init_values"] = "1e-5"
    if "reg_token" in weights:
        shown["reg_tokens"] = weights["reg_token"].shape[1]
    patches = getattr(getattr(model, "patch_embed", None), "num_patches", None)
    if "pos_embed" in weights and weights["pos_embed"].shape[1] == patches:
        shown["no_embed_class"] = "true"
    first, second = (weights.get(f"blocks.0.mlp.{layer}.weight") for layer in ("fc1", "fc2"))
    if first is not None and second is not None and len(first) == 2 * second.shape[1]:
        shown |= _SWIGLU
    return shown


def _safetensors(files: ModelFiles, call: str) -> list[Path]:
    """Its files of weights. `call` is how its own library would load it."""
    paths = files.weights()
    if not paths:
        raise InputError(
            f"cannot load the encoder {files.name} since it has no safetensors weights, and milgpu opens no pickled "
            f"ones, which can run code; if you trust it, save its weights as model.safetensors in a folder with its "
            f"config.json, or give the module {call} as the encoder"
        )
    return paths


def _misfit(missing: Collection[str], unexpected: Collection[str], misshapen: Collection[str]) -> str:
    """How a file's weights fail to be those of the network that was built for it, in words; "" if they are."""
    faults = {
        "would leave {} of its weights unused ({})": [key for key in unexpected if not HEADS.match(key)],
        "lacks {} of its weights ({})": missing,
        "has {} of its weights in other shapes than its layers take ({})": misshapen,
    }
    needed = {words: sorted(key for key in keys if not NEEDLESS.search(key)) for words, keys in faults.items()}
    return ", and ".join(words.format(len(keys), listed(keys, 2)) for words, keys in needed.items() if keys)
