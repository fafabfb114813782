"""An encoder runs with its publisher's recipe and all its weights, or says why it cannot."""

import hashlib
import json
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

import milgpu
from milgpu.core.schema import differences
from milgpu.data import extract_images, from_images
from milgpu.data.slides.survey import EXTRACTION
from milgpu.runtime.errors import InputError

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.cpu  # a card's convolutions round to TF32

TILE = Image.fromarray(np.random.default_rng(0).integers(30, 200, (48, 48, 3), dtype=np.uint8))
MEAN, STD = [0.707, 0.579, 0.704], [0.212, 0.230, 0.178]
PROCESSOR = {"image_mean": MEAN, "image_std": STD, "size": {"height": 32, "width": 32}, "resample": 3}
PRETRAINED_CFG = {"mean": MEAN, "std": STD, "input_size": [3, 32, 32], "interpolation": "bicubic"}
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
VIT = SIZES | {"image_size": 32, "patch_size": 8}
TEXT = SIZES | {"vocab_size": 9, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
SWIN = {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 4}
FAMILIES = {
    "registers": ("Dinov2WithRegistersModel", VIT | {"num_register_tokens": 2}),
    "convnext": ("ConvNextForImageClassification", {"num_stages": 2, "hidden_sizes": [4, 8], "depths": [1, 1]}),
    "clip": ("CLIPModel", {"vision_config": VIT, "text_config": TEXT}),
    "siglip": ("SiglipModel", {"vision_config": VIT, "text_config": TEXT}),
    "swin": ("SwinForImageClassification", SWIN | {"image_size": 32}),
    "vit": ("ViTModel", VIT),
}


def scrambled(model):
    """Every weight is random, so that no norm or scale can be skipped unnoticed."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data = 0.3 * torch.randn(weight.shape, generator=generator)
    return model.eval().requires_grad_(False)


def published(folder, family="vit", processor=PROCESSOR):
    name, settings = FAMILIES[family]
    kind = getattr(transformers, name)
    model = scrambled(kind(kind.config_class(**settings)))
    model.save_pretrained(folder)
    if processor:
        write(folder / "preprocessor_config.json", processor)
    return model


def write(path, settings):
    """Add to a JSON file."""
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def prepared(pixels=32, mean=MEAN, std=STD, resample=Image.Resampling.BICUBIC):
    x = (np.asarray(TILE.resize((pixels, pixels), resample)) / 255 - mean) / std
    return torch.tensor(x, dtype=torch.float32).permute(2, 0, 1)[None]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def features(tmp_path):
    TILE.save(tmp_path / "a.png")

    def features(encoder, **settings):
        out = tmp_path / f"out{len(list(tmp_path.iterdir()))}"
        return from_images(tmp_path / "a.png", out, encoder=encoder, tile=48, min_tissue=0, **settings).bags[0]

    return features


def assert_same(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach(), atol=1e-5)


# Models of transformers


@pytest.mark.parametrize("family", ["registers", "convnext", "clip", "siglip", "swin"])
def test_a_model_gives_its_own_pooled_output_at_its_own_size(family, folder, features):
    model = published(folder, family)
    tower = getattr(model, "vision_model", model.base_model)
    assert_same(features(folder), tower(prepared()).pooler_output)


def test_the_recipe_is_found_wherever_it_is_kept_and_is_never_assumed(folder, features):
    model = published(folder, processor=None)
    expected = model(prepared()).last_hidden_state[:, 0]  # ViT's pooler is not used
    with pytest.raises(InputError, match=r"does not state how its input is normalised; .* source\.mean="):
        features(folder)
    assert_same(features(folder, mean=MEAN, std=STD), expected)
    larger = model(prepared(48), interpolate_pos_encoding=True).last_hidden_state[:, 0]
    assert_same(features(folder, mean=MEAN, std=STD, pixels=48), larger)

    write(folder / "config.json", {"pretrained_cfg": PRETRAINED_CFG})
    assert_same(features(folder), expected)

    write(folder / "config.json", {"pretrained_cfg": None})
    write(folder / "preprocessor_config.json", {"image_mean": 0.5, "image_std": 0.5})
    write(folder / "processor_config.json", {"image_processor": PROCESSOR})
    assert_same(features(folder), expected)


@pytest.mark.parametrize(
    ("stated", "options", "x"),
    [
        ({"resample": 2}, {}, prepared(resample=Image.Resampling.BILINEAR)),
        ({"resample": None, "size": 32}, {}, prepared(resample=Image.Resampling.BILINEAR)),
        ({"do_normalize": False}, {}, prepared(mean=0, std=1)),
        ({"do_rescale": False, "image_mean": 102, "image_std": 51}, {}, prepared(mean=0.4, std=0.2)),
        ({"do_flip_channel_order": True}, {}, prepared().flip(1)),
        ({"size": {"shortest_edge": 40}, "crop_size": 32}, {}, prepared()),
        ({"size": {"shortest_edge": 40}, "crop_size": 32}, {"crop": True}, prepared(40)[..., 4:36, 4:36]),
        ({"size": {"shortest_edge": 32}, "crop_pct": 0.86}, {"crop": True}, prepared(37)[..., 2:34, 2:34]),
        ({}, {"mean": 0.5}, prepared(mean=0.5)),
    ],
)
def test_each_step_of_a_processor_is_followed(stated, options, x, folder, features):
    model = published(folder, processor=PROCESSOR | stated)
    assert_same(features(folder, **options), model(x).last_hidden_state[:, 0])


def test_a_stated_pooling_leaves_out_the_registers(folder, features):
    tokens = published(folder, "registers")(prepared()).last_hidden_state
    assert_same(features(folder, pooling="mean"), tokens[:, 3:].mean(1))
    assert_same(features(folder, pooling="cls+mean"), torch.cat([tokens[:, 0], tokens[:, 3:].mean(1)], 1))
    with pytest.raises(InputError, match="is for a CLIP model"):
        features(folder, pooling="projection")


def test_clip_gives_its_projection_and_runs_as_a_module_too(folder, features):
    model = published(folder, "clip")
    pooled = model.vision_model(prepared()).pooler_output
    assert_same(features(folder, pooling="projection"), model.visual_projection(pooled))
    assert_same(features(transformers.AutoModel.from_pretrained(folder)), pooled)


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"model_type": "dinov2"}, r"would leave 1 of its weights unused \('embeddings.register_tokens'\)"),
        ({"num_hidden_layers": 2}, r"lacks \d+ of its weights"),
        ({"num_register_tokens": 3}, "in other shapes"),
    ],
)
def test_weights_that_do_not_fit_are_refused(stated, message, folder, features):
    published(folder, "registers")
    write(folder / "config.json", stated | {"out_features": None, "out_indices": None, "stage_names": None})
    with pytest.raises(InputError, match=message):
        features(folder)


def test_weights_in_shards_are_all_loaded(folder, features):
    model = published(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="4KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert_same(features(folder), model(prepared()).last_hidden_state[:, 0])


# Users' modules


class Patches(nn.Module):
    """Gives a map of features, or tokens, or a map with its channels last."""

    def __init__(self, form, **attributes):
        super().__init__()
        self.layer = scrambled(nn.Conv2d(3, 5, 8, 8))
        self.form = form
        vars(self).update(attributes)

    def forward(self, x):
        x = self.layer(x)
        return {"map": x, "tokens": x.flatten(2).mT, "last": x.permute(0, 2, 3, 1)}[self.form]


def test_a_modules_tokens_or_map_are_pooled_and_never_flattened_unasked(features):
    expected = Patches("map")(prepared(48, 0, 1))
    for form in ("tokens", "map"):
        with pytest.raises(InputError, match="not one row; set pooling to"):
            features(Patches(form))
        assert_same(features(Patches(form), pooling="mean"), expected.mean((2, 3)))
    assert_same(features(Patches("tokens"), pooling="cls"), expected[..., 0, 0])
    assert_same(features(Patches("map"), pooling="flatten"), expected.flatten(1))


def test_a_module_runs_with_the_recipe_that_it_carries(features):
    module = Patches("last", pretrained_cfg=PRETRAINED_CFG, output_fmt="NHWC")
    assert_same(features(module, pooling="mean"), module.layer(prepared()).mean((2, 3)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": [0.5, 0.5]}, "mean must be a number, or a list of three"),
        ({"mean": [124, 116, 104]}, "divide them by 255"),
        ({"std": 0}, "std must be a positive number"),
        ({"pooling": "best"}, "pooling must be"),
        ({"pooling": "cls"}, "no class token"),
        ({"encoder_args": {"depth": 1}}, "given by name"),
    ],
)
def test_mistaken_options_are_named(options, message, features):
    with pytest.raises(InputError, match=message):
        features(Patches("map"), **options)


# Stored features


def stored_without_a_recipe(image, out, model, encoder):
    """Features whose settings are those of files that state no recipe, with the checksum that those have."""
    extract_images(image, out, encoder=encoder, tile=32, min_tissue=0)
    tensors = [torch.tensor(MEAN), torch.tensor(STD), *model.state_dict().values()]
    checksum = zlib.crc32(b"".join(tensor.numpy().tobytes() for tensor in tensors))
    with h5py.File(out / "a.h5", "r+") as file:
        now = json.loads(file.attrs[EXTRACTION])
        before = {key: now[key] for key in now.keys() - {"mean", "std", "pooling", "interpolation", "crop"}}
        before["weights"] = f"{checksum:08x}"
        file.attrs[EXTRACTION] = json.dumps(before)
    return before, now


@pytest.mark.parametrize(("family", "was_right"), [("registers", True), ("swin", True), ("convnext", False)])
def test_features_that_state_no_recipe_are_reused_only_if_they_followed_it(family, was_right, folder, tmp_path):
    model = published(folder, family).base_model
    image, out = tmp_path / "a.png", tmp_path / "out"
    TILE.save(image)
    before, now = stored_without_a_recipe(image, out, model, folder)
    assert (differences(before, now) == "") == was_right  # which is what a stored model asks of new data
    if was_right:
        assert extract_images(image, out, encoder=folder, tile=32, min_tissue=0).reused == 1
    else:
        with pytest.raises(InputError, match=r"other settings .* no record of the encoder's recipe"):
            extract_images(image, out, encoder=folder, tile=32, min_tissue=0)


@pytest.mark.parametrize("change", [{"mean": 0.5}, {"pooling": "mean"}, {"crop": True}])
def test_features_of_two_recipes_are_not_mixed(change, folder, tmp_path):
    published(folder, processor=PROCESSOR | {"size": 40, "crop_size": 32})
    for name, options in {"a": {}, "b": change}.items():
        TILE.save(tmp_path / f"{name}.png")
        extract_images(tmp_path / f"{name}.png", tmp_path / "out" / name, encoder=folder, tile=24, **options)
    with pytest.raises(InputError, match=f"{next(iter(change))} .* against .* do not compare"):
        milgpu.read(tmp_path / "out")


def test_the_default_encoder_takes_a_tile_at_its_own_size(folder, features):
    config = transformers.Dinov2Config(hidden_size=384, image_size=518, num_hidden_layers=0, num_attention_heads=6)
    model = scrambled(transformers.Dinov2Model(config))
    model.save_pretrained(folder)
    write(folder / "preprocessor_config.json", PROCESSOR | {"size": 256, "crop_size": 224})
    assert_same(features(folder), model(prepared(70)).pooler_output)


# Failures to load


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """A Hub on loopback, which serves `folder` as lab/open. It gives the list of the paths that were asked for."""
    from huggingface_hub import constants, file_download

    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            model, file = self.path.split("/")[2], folder / self.path.rpartition("/")[2]
            refusal = {"open": None, "gated": "GatedRepo"}.get(model, "RepoNotFound")
            error = refusal or (None if file.is_file() else "EntryNotFound")
            content = b"" if error else file.read_bytes()
            self.send_response(401 if refusal else 404 if error else 200)
            headers = {"X-Error-Code": error} if error else {"ETag": hashlib.sha256(content).hexdigest()}
            for key, value in (headers | {"X-Repo-Commit": "a" * 40, "Content-Length": len(content)}).items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for key, value in settings.items():
            monkeypatch.setattr(constants, key, value)
            monkeypatch.setattr(file_download, key, value, raising=False)  # which has copies before version 1
        monkeypatch.setenv("MILGPU_OFFLINE", "0")
        monkeypatch.setenv("no_proxy", "*")
        yield asked
        server.shutdown()


def test_a_name_is_downloaded_once_and_never_when_offline(hub, folder, features, monkeypatch):
    expected = published(folder)(prepared()).last_hidden_state[:, 0]
    monkeypatch.setenv("MILGPU_OFFLINE", "1")
    with pytest.raises(InputError, match="has not been downloaded, which MILGPU_OFFLINE forbids"):
        features("lab/open")
    assert not hub

    monkeypatch.setenv("MILGPU_OFFLINE", "0")
    assert_same(features("lab/open"), expected)

    hub.clear()
    features("lab/open")
    assert [path.rpartition("/")[2] for path in hub] == ["config.json"]

    hub.clear()
    monkeypatch.setenv("MILGPU_OFFLINE", "1")
    assert_same(features("hf-hub:lab/open"), expected)
    assert not hub


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lab/gated", "is gated; ask for access at https://huggingface.co/lab/gated"),
        ("lab/absent", "there is no model lab/absent on the Hugging Face Hub"),
        ("lab/open", "no safetensors weights, .* pickled .*AutoModel.from_pretrained"),
        ("model/absent", "there is no folder model/absent in"),
        ("./absent", r"there is no folder \./absent"),
        ("absent", "there is no folder absent"),
        ("model/config.json", "is a file; name a folder"),
        (".", "has no config.json"),
    ],
)
def test_each_failure_to_find_a_model_has_its_own_message(name, message, hub, folder, features, monkeypatch):
    published(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    monkeypatch.chdir(folder.parent)
    with pytest.raises(InputError, match=message):
        features(name)
    assert not any(path.endswith(".bin") for path in hub)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("raise ModuleNotFoundError(name='timm')", "needs timm, which is not installed; pip install timm"),
        ("raise RuntimeError('operator torchvision::nms does not exist')", r"does not import \(operator torchvision"),
    ],
)
def test_timm_that_is_absent_is_told_from_timm_that_is_broken(code, message, folder, features, monkeypatch):
    folder.mkdir()
    write(folder / "config.json", {"architecture": "resnet18", "pretrained_cfg": PRETRAINED_CFG})
    (folder / "timm.py").write_text(code)
    monkeypatch.delitem(sys.modules, "timm", raising=False)
    monkeypatch.syspath_prepend(folder)
    with pytest.raises(InputError, match=message):
        features(folder)


# Models of timm

TIMM_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 8, "depth": 1, "num_heads": 1}
TIMM_FAMILIES = {
    "vit_small_patch14_reg4_dinov2": TIMM_VIT,
    "convnext_atto": {"dims": [4, 4, 8, 8], "depths": [1, 1, 1, 1]},
    "vit_base_patch32_clip_224": TIMM_VIT,
    "swin_tiny_patch4_window7_224": SWIN | {"img_size": 32},
}


class Halves(nn.Module):
    """A network with the interface of timm's. It has LayerScale only if it is built with `init_values`."""

    output_fmt = "NHWC"

    def __init__(self, num_classes, init_values=None, **_):
        super().__init__()
        self.stem = nn.Conv2d(3, 5, 8, 8)
        self.ls1 = nn.ParameterDict({"gamma": torch.ones(5)} if init_values else {})
        self.head = nn.Linear(5, num_classes) if num_classes else nn.Identity()

    def forward_features(self, x):
        return self.stem(x).permute(0, 2, 3, 1) * self.ls1.get("gamma", 1)

    def forward_head(self, x, pre_logits=False):
        return x.amax((1, 2)) if pre_logits else self.head(x.amax((1, 2)))


def test_timms_route_with_a_stand_in_for_timm(folder, features, monkeypatch):
    stand_in = SimpleNamespace(is_model=bool, create_model=lambda _, **arguments: Halves(**arguments), layers=None)
    monkeypatch.setitem(sys.modules, "timm", stand_in)
    hidden = published_by_timm(stand_in, folder, "halves", {}, num_classes=3, init_values=1).forward_features(
        prepared()
    )
    with pytest.raises(InputError, match=r"1 of its weights unused \('ls1.gamma'\).*\{init_values:1e-5\}"):
        features(folder)
    assert_same(features(folder, encoder_args={"init_values": 1e-5}), hidden.amax((1, 2)))
    assert_same(features(folder.rename(folder.with_name("UNI")), pooling="mean"), hidden.mean((1, 2)))


@pytest.fixture
def timm():
    try:
        import timm
    except (ImportError, RuntimeError) as error:
        pytest.skip(f"needs timm ({error})")
    return timm


def published_by_timm(timm, folder, architecture, stated, **unstated):
    model = scrambled(timm.create_model(architecture, **stated, **unstated))
    folder.mkdir()
    save_file(model.state_dict(), folder / "model.safetensors")
    write(folder / "config.json", {"architecture": architecture, "model_args": stated})
    write(folder / "config.json", {"pretrained_cfg": PRETRAINED_CFG})
    model.pretrained_cfg = PRETRAINED_CFG
    return model


@pytest.mark.parametrize("architecture", TIMM_FAMILIES)
def test_a_model_of_timm_gives_its_own_pooled_output(architecture, timm, folder, features):
    model = published_by_timm(timm, folder, architecture, TIMM_FAMILIES[architecture], num_classes=3)
    by_folder, as_module = features(folder), features(model)
    model.reset_classifier(0)
    for ours in (by_folder, as_module, features(model)):
        assert_same(ours, model(prepared()))
    if architecture.startswith("swin"):
        assert_same(features(folder, pooling="mean"), model(prepared()))


def test_registers_and_layer_scale_are_never_lost(timm, folder, features):
    card = {"init_values": 1e-5, "reg_tokens": 2, "no_embed_class": True}
    model = published_by_timm(timm, folder, "vit_tiny_patch16_224", TIMM_VIT, num_classes=0, **card)
    with pytest.raises(
        InputError, match=r"unused .* 'source.encoder_args=\{init_values:1e-5,reg_tokens:2,no_embed_class:true\}'"
    ):
        features(folder)
    assert_same(features(folder, encoder_args=card), model(prepared()))
    with pytest.raises(InputError, match=r"cannot build .* correct encoder_args"):
        features(folder, encoder_args={"registers": 2})


def test_a_known_model_gets_the_arguments_and_the_pooling_of_its_card(timm, tmp_path, features):
    stated = TIMM_VIT | {"reg_tokens": 4, "global_pool": "", "num_classes": 0}
    layers = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": nn.SiLU}
    tokens = published_by_timm(timm, tmp_path / "Virchow2", "vit_huge_patch14_224", stated, **layers)(prepared())
    expected = torch.cat([tokens[:, 0], tokens[:, 5:].mean(1)], 1)
    assert_same(features(tmp_path / "Virchow2"), expected)

    unknown = (tmp_path / "Virchow2").rename(tmp_path / "unknown")
    for arguments, message in [
        (None, "in other shapes .*mlp_layer:SwiGLUPacked"),
        ({"mlp_layer": "SwiGLUPacked"}, "add act_layer"),
        (layers, "set pooling to cls, mean or cls"),
    ]:
        with pytest.raises(InputError, match=message):
            features(unknown, encoder_args=arguments)
    named = {"mlp_layer": "timm.layers.SwiGLUPacked", "act_layer": "torch.nn.SiLU"}
    assert_same(features(unknown, encoder_args=named, pooling="cls+mean"), expected)


def test_a_model_of_timm_with_a_fixed_size_takes_another(timm, folder, features):
    published_by_timm(timm, folder, "vit_tiny_patch16_224", TIMM_VIT, num_classes=0)
    weights = {"state_dict": load_file(folder / "model.safetensors"), "custom_load": False}
    resized = TIMM_VIT | {"img_size": 48, "num_classes": 0}
    model = timm.create_model("vit_tiny_patch16_224", True, pretrained_cfg_overlay=weights, **resized).eval()
    assert_same(features(folder, pixels=48), model(prepared(48)))
    assert_same(features(folder, encoder_args={"img_size": 48}), model(prepared(48)))


def test_a_model_of_timm_is_built_for_the_size_that_its_recipe_states(timm, folder, features):
    stated = {key: value for key, value in TIMM_VIT.items() if key != "img_size"}
    model = published_by_timm(timm, folder, "vit_giant_patch14_reg4_dinov2", stated, img_size=32)
    write(folder / "config.json", {"pretrained_cfg": PRETRAINED_CFG | {"fixed_input_size": True}})
    assert_same(features(folder), model(prepared()))
