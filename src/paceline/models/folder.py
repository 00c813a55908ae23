"""Reads and checks a model folder's small files, without loading any weights."""

import json
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from paceline.errors import StartupError, explained, one_line
from paceline.kv.keys import digest
from paceline.models.families import FAMILIES
from paceline.models.vision.families import VISION_FAMILIES

type KnownSettings = Mapping[str, list[object] | None]  # each one's values, or None for any

VOCABULARIES = {"tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model"}
MODEL_FILES = ("config.json", "model.safetensors.index.json", "[!.]*.safetensors", "*.py")
LIBRARY_LOCK = threading.RLock()  # the lazy imports of `transformers` fail on two threads at once
_LFS_POINTER = b"version https://git-lfs"
_PORTED = {"internvl_chat", "chatglm"}  # their publishers have them again, as NAME-hf


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"can't read {path}: {error.strerror}") from error


def is_there(path: Path) -> bool:
    """`exists` would pass over a broken link, or a file in a folder that may not be read."""
    with _reading(path), suppress(FileNotFoundError, NotADirectoryError):
        return bool(path.lstat())
    return False


def require_content(path: Path) -> None:
    with _reading(path), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise StartupError(f"{path} is a Git LFS pointer: run `git lfs pull`")


def read_text(path: Path) -> str:
    try:
        with _reading(path):
            return path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise StartupError(f"{path} is not UTF-8 text: {one_line(error)}") from error


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        require_content(path)
        raise StartupError(f"{path} is not valid JSON: {one_line(error)}") from error
    if not isinstance(content, kind):
        raise StartupError(f"{path} does not hold a JSON {'object' if kind is dict else 'list'}")
    return content


def read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if is_there(path) else {}


def require_applied(settings: dict[str, Any], known: KnownSettings, owner: str) -> None:
    """A setting that we would ignore must be off."""
    for name, value in settings.items():
        if value and (allowed := known.get(name, [])) is not None and value not in allowed:
            raise StartupError(f"{owner} has {name} = {value!r}, which is not supported")


@contextmanager
def library_folder(folder: Path, patterns: Iterable[str], failure: str) -> Iterator[Path]:
    """These files, for `transformers`, which reads only UTF-8 with no byte order mark.

    Whatever it raises becomes a message that begins with `failure`.
    """
    with tempfile.TemporaryDirectory() as parent:
        clean = Path(parent, digest(str(folder)).hex()[:16])  # remote code is cached by this name
        clean.mkdir()
        paths = sorted({it for pattern in patterns for it in folder.glob(pattern)})
        for path in paths:
            (copy := clean / path.relative_to(folder)).parent.mkdir(exist_ok=True)
            if path.suffix == ".json" and path.name not in VOCABULARIES:
                read_json(path)  # so that an error names the file
            if path.suffix in (".json", ".jinja", ".txt"):
                copy.write_text(read_text(path), "utf-8")
            else:
                copy.symlink_to(path.absolute())
        try:
            with explained(failure):
                yield clean
        except StartupError as error:
            for path in paths:  # only now, since these are large and some may be unused
                if path.name in VOCABULARIES:
                    (read_json if path.suffix == ".json" else require_content)(path)
            raise StartupError(str(error).replace(str(clean), str(folder))) from error


def read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    if not isinstance(config.get("model_type"), str):
        raise StartupError(f"{folder / 'config.json'} has no model_type")
    return config


def require_known(folder: Path, name: str | None) -> None:
    """That the native engine has a way to run it."""
    config = read_config(folder)
    family = config["model_type"]
    if family in _PORTED:
        raise StartupError(
            f"this {family} model comes with its own code, which can't be served even with "
            f"--trust-remote-code: use its port to transformers, usually {name or folder.name}-hf"
        )
    if family in VISION_FAMILIES:
        return
    if "vision_config" in config:
        known = ", ".join(VISION_FAMILIES)
        raise StartupError(f"the vision model_type {family!r} is not supported; these are: {known}")
    if pools(folder, config):
        return
    classes = str(config.get("architectures") or "ForCausalLM")
    if "ForCausalLM" not in classes and "LMHead" not in classes:
        raise StartupError(
            f"the checkpoint is a {classes}: not a model that generates text, "
            "nor one with sentence-transformers' modules.json"
        )
    if not _has_definition(family) and "AutoModelForCausalLM" not in str(config.get("auto_map")):
        raise StartupError(f"model_type {family!r} is no causal model that transformers knows")


def text_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The decoder's, which a vision model may have a level down."""
    return text if isinstance(text := config.get("text_config"), dict) else config


def is_classifier(config: dict[str, Any]) -> bool:
    return "ForSequenceClassification" in str(config.get("architectures"))


def pools(folder: Path, config: dict[str, Any]) -> bool:
    """Whether it makes a vector or a score of a text."""
    return is_classifier(config) or is_there(folder / "modules.json")


def is_native(family: str) -> bool:
    return family in FAMILIES or family in VISION_FAMILIES


def needs_own_code(folder: Path, is_trusted: bool) -> bool:
    """Code in its folder is run only if nothing else can serve it, and only with consent."""
    config = read_config(folder)
    # Embedding models often keep a known model_type, and change its attention.
    if pools(folder, config):
        if not config.get("auto_map"):
            return False
    elif _has_definition(config["model_type"]):
        return False
    if "--" in str(config.get("auto_map")):
        raise StartupError(
            "its auto_map names code in another repository: copy that into its folder"
        )
    if not is_trusted:
        raise StartupError(
            f"this {config['model_type']} model comes with its own code: read that, and give "
            "--trust-remote-code to run it"
        )
    return True


def _has_definition(family: str) -> bool:
    if is_native(family):
        return True
    with LIBRARY_LOCK:
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def read_generation_config(folder: Path) -> dict[str, Any]:
    """The model's own sampling defaults and end tokens."""
    settings = read_optional(folder / "generation_config.json")
    if settings.get("eos_token_id") is None:
        config = read_config(folder)
        settings["eos_token_id"] = (text_settings(config) | config).get("eos_token_id")
    return settings


def weight_files(folder: Path) -> list[Path]:
    """The files that hold the weights, whether they are there or not."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if is_there(single):
        return [single]
    if not is_there(index):
        named = list(folder.glob("gptq_model*.safetensors"))  # as AutoGPTQ saves it
        return named if len(named) == 1 else [single]
    return indexed_files(index)


def indexed_files(index: Path) -> list[Path]:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise StartupError(f"{index} has no weight_map")
    return [index.parent / name for name in sorted(set(map(str, names.values())))]
