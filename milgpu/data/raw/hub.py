"""Finding a published model's files, in a folder or on the Hugging Face Hub."""

import importlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from milgpu.data.raw.common import optional
from milgpu.runtime.errors import InputError
from milgpu.runtime.files import Location, is_offline

WEIGHTS = ("model.safetensors", "open_clip_model.safetensors")
SHARDS = "model.safetensors.index.json"
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>[\w./-]+))?")


@dataclass(frozen=True)
class ModelFiles:
    """The files of one model. Those on the Hub are downloaded into its cache as they are asked for.

    Attributes
    ----------
    name : str
        The name on the Hub, or that of the folder.
    folder : Path
        It has `config.json`. For a model on the Hub, it is the cache's folder of one commit.
    is_local : bool
    """

    name: str
    folder: Path
    is_local: bool

    @classmethod
    def find(cls, encoder: Location) -> "ModelFiles":
        """From a folder, or a name as `transformers` or timm writes it."""
        text = re.sub(r"^(hf[-_]hub|local-dir):", "", str(encoder))
        folder = Path(os.path.expanduser(text))
        if os.path.isfile(folder):
            raise InputError(f"the encoder {text} is a file; name a folder that has config.json and model.safetensors")
        if os.path.isdir(folder):
            if not (folder / "config.json").is_file():
                raise InputError(f"the folder {text} has no config.json; name the encoder's own folder, which has one")
            return cls(folder.resolve().name, folder, is_local=True)
        named = HUB_NAME.fullmatch(text)
        if named is None:
            raise InputError(f"there is no folder {text}; correct the encoder's path")
        name = named["name"] if "/" in named["name"] else _hub_name_in_timm(named["name"])
        optional("transformers", "images")  # which brings the Hub's client
        config = _download(name, "config.json", named["revision"], is_needed=True)
        if config is None:
            _check_not_a_path(name)
            raise InputError(f"there is no model {name} with a config.json; correct the name, or give a torch module")
        return cls(name, config.parent, is_local=False)

    def get(self, file: str, is_needed: bool = False) -> Path | None:
        """A file's path, or None if the model has no such file."""
        if (self.folder / file).is_file():
            return self.folder / file
        return None if self.is_local else _download(self.name, file, self.folder.name, is_needed)

    def settings(self, file: str) -> dict[str, Any]:
        """What one of its JSON files states, which is nothing if there is no such file."""
        path = self.get(file)
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except (OSError, TypeError, ValueError) as error:
            raise InputError(f"cannot read the encoder's {path} ({error}); correct it, or download it again") from error

    def weights(self) -> list[Path]:
        """Its safetensors files. There are none if its weights are pickled."""
        for file in WEIGHTS:
            if path := self.get(file):
                return [path]
        shards = sorted(set(self.settings(SHARDS).get("weight_map", {}).values()))
        if shards:
            return [self.get(shard, is_needed=True) or self.folder / shard for shard in shards]
        if any(path.suffix in PICKLES for path in self.folder.iterdir()):
            return []
        if self.is_local:
            raise InputError(f"the folder {self.folder} has no weights; put the encoder's {WEIGHTS[0]} into it")
        self.get(WEIGHTS[0], is_needed=True)  # which fails if the Hub is out of reach, and cannot tell
        return []


def import_timm(name: str) -> ModuleType:
    """timm, which the encoder `name` needs."""
    try:
        return importlib.import_module("timm")
    except Exception as error:  # a torchvision that was built for another torch raises RuntimeError, among others
        if isinstance(error, ModuleNotFoundError) and error.name == "timm":
            raise InputError(f"the encoder {name} needs timm, which is not installed; pip install timm") from error
        raise InputError(
            f"the encoder {name} needs timm, which is installed but does not import ({reason_of(error)}); "
            "install torch and torchvision together, from the same index"
        ) from error


def reason_of(error: BaseException) -> str:
    """The first line of another library's message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _hub_name_in_timm(name: str) -> str:
    """Where timm publishes a model of its own, such as `resnet50` or `resnet50.a1_in1k`."""
    advice = "a name on the Hub has an owner, as in facebook/dinov2-small or timm/resnet50.a1_in1k"
    try:
        stated = import_timm(name).models.get_pretrained_cfg(name)
    except InputError as error:
        raise InputError(f"there is no folder {name}, and {advice}. If it is timm's name: {error}") from error
    except RuntimeError:  # timm knows the architecture, but not the tag
        stated = None
    if stated is None or not stated.hf_hub_id:
        raise InputError(f"there is no folder {name}, and timm has no weights of that name; {advice}")
    return stated.hf_hub_id


def _download(name: str, file: str, revision: str | None, is_needed: bool) -> Path | None:
    """A file from the Hub or its cache, or None if the model has no such file.

    If the cache lacks the file and the Hub cannot be asked, that is an error only where the file `is_needed`.
    """
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    if not is_needed and not isinstance(try_to_load_from_cache(name, file, revision=revision), str | None):
        return None  # the cache knows that this commit lacks it, which spares a node without a network the wait
    switch = "MILGPU_OFFLINE" if is_offline() else "HF_HUB_OFFLINE" if constants.HF_HUB_OFFLINE else ""
    try:
        return Path(hf_hub_download(name, file, revision=revision, local_files_only=bool(switch)))
    except errors.GatedRepoError as error:
        if not is_needed:
            return None
        raise InputError(
            f"the encoder {name} is gated; ask for access at https://huggingface.co/{name}, and then log in with "
            "`hf auth login` or set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"the encoder {name} has no revision {revision}; correct what follows the @") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        _check_not_a_path(name)
        raise InputError(
            f"there is no model {name} on the Hugging Face Hub, and no such folder; correct the name or, if the model "
            "is private, log in with `hf auth login`"
        ) from error
    except errors.LocalEntryNotFoundError as error:
        response = getattr(error.__cause__, "response", None)
        if not is_needed or getattr(response, "status_code", None) == 404:  # as a mirror of the Hub answers
            return None
        _check_not_a_path(name)
        lacking = f"the encoder {name} is not a folder, and its {file} has not been downloaded"
        if switch:
            message = f"{lacking}, which {switch} forbids while it keeps milgpu offline; unset it"
        else:
            reason = reason_of(error.__cause__ or error)
            message = f"{lacking}, since the Hub cannot be reached ({reason}); check the network and any proxy"
        raise InputError(f"{message}, or copy the model's folder here and name that") from error
    except errors.EntryNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"cannot download {file} of the encoder {name} ({reason_of(error)})") from error


def _check_not_a_path(name: str) -> None:
    """`models/uni` has the form of a name on the Hub, but was meant as a path if there is a folder `models`."""
    if Path(name).parent.is_dir():
        raise InputError(f"there is no folder {name} in {Path.cwd()}; correct the encoder's path")
