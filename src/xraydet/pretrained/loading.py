"""Finds, downloads and reads the value of `weights=`, and recognizes its format. No code from a file is run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from xraydet.checkpoint import Checkpoint, read_torch_file
from xraydet.config.model import HUB_PREFIX
from xraydet.errors import FileError, UserError
from xraydet.files import read_json
from xraydet.pretrained import torchvision_rcnn, transformers_rtdetr, ultralytics_models
from xraydet.pretrained.conversion import rename_keys
from xraydet.pretrained.weights import PretrainedWeights, StateDict

CONFIG_FILE = "config.json"
PREPROCESSOR_FILE = "preprocessor_config.json"
TENSOR_FILES = ("model.safetensors", "pytorch_model.bin")
STATE_DICT_KEYS = ("model", "state_dict", "model_state_dict")
"""Where training scripts keep the state dict in their files."""
WRAPPER_PATTERN = r"^(module\.|_orig_mod\.)+"  # from DistributedDataParallel and torch.compile


def load_weights(source: str) -> PretrainedWeights:
    """Read weights in any supported format.

    Args:
        source: A checkpoint, a state dict file, a `transformers` directory, or `hf://OWNER/NAME`.

    Raises:
        UserError: If the source is missing or damaged, holds pickled objects, or is not exactly one of our models.
    """
    path = Path(source)
    if source.startswith(HUB_PREFIX) or path.is_dir():
        return _load_transformers_model(source)
    if not path.exists():
        raise FileError(
            path,
            "There is no such file or directory. weights= takes a checkpoint, a state dict, a transformers directory, "
            f"or {HUB_PREFIX}OWNER/NAME for a model on the Hugging Face Hub.",
        )
    content = _read_tensor_file(path)
    if "format" in content:
        return PretrainedWeights.from_checkpoint(Checkpoint.from_file_content(content, path, "checkpoint"))
    with _attribute_errors_to(source):
        state = _extract_state_dict(content)
        if torchvision_rcnn.is_faster_rcnn(state):
            return torchvision_rcnn.convert_faster_rcnn(state)
        if ultralytics_models.is_ultralytics_model(state):
            return ultralytics_models.convert_ultralytics_model(state, content.get("names"))
        if "model.enc_score_head.weight" in state:
            raise UserError(f"For transformers' weights, name the directory that has {CONFIG_FILE} and this file.")
        raise UserError(
            "It is neither an xraydet checkpoint, nor the state dict of an Ultralytics detector or of torchvision's "
            "Faster R-CNN. For a backbone's ImageNet weights, use model.backbone.pretrained=true."
        )


def _load_transformers_model(source: str) -> PretrainedWeights:
    config_path = _find_file(source, CONFIG_FILE)
    if config_path is None:
        raise FileError(source, f"It has no {CONFIG_FILE}, as a transformers model has. Name a file, such as best.pt.")
    preprocessor_path = _find_file(source, PREPROCESSOR_FILE)
    with _attribute_errors_to(source):
        config = read_json(config_path)
        preprocessor_config = read_json(preprocessor_path) if preprocessor_path else {}
        architecture = transformers_rtdetr.find_architecture(config, preprocessor_config)  # before the large download
    tensor_path = next(filter(None, (_find_file(source, name) for name in TENSOR_FILES)), None)
    if tensor_path is None:
        raise FileError(source, f"It has neither {' nor '.join(TENSOR_FILES)}.")
    with _attribute_errors_to(source):
        state = _extract_state_dict(_read_tensor_file(tensor_path))
        return transformers_rtdetr.convert_rtdetr(state, config, architecture)


def _find_file(source: str, file_name: str) -> Path | None:
    """Return the local path of a file in a directory or a Hub repository, or None if `source` lacks it."""
    if source.startswith(HUB_PREFIX):
        return _download_file(source.removeprefix(HUB_PREFIX), file_name)
    path = Path(source, file_name)
    return path if path.is_file() else None


def _download_file(repository: str, file_name: str) -> Path | None:
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    was_telemetry_disabled = constants.HF_HUB_DISABLE_TELEMETRY
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        return Path(hf_hub_download(repository, file_name))
    except errors.RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        # Without a connection, the cache still records which files the repository lacks.
        if isinstance(error, errors.LocalEntryNotFoundError) and try_to_load_from_cache(repository, file_name):
            return None
        raise UserError(
            f"weights={repository} is not a local path, and the Hugging Face Hub did not provide its {file_name} "
            f"({type(error).__name__}). Check the name and the connection, or name a local directory."
        ) from None
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = was_telemetry_disabled


def _read_tensor_file(path: Path) -> dict[Any, Any]:
    if path.suffix != ".safetensors":
        content = read_torch_file(path)
        return content if isinstance(content, dict) else {}
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise FileError(path, f"It cannot be read as safetensors. Copy it again from its source. {error}") from None


def _extract_state_dict(content: dict[Any, Any]) -> StateDict:
    content = next((content[key] for key in STATE_DICT_KEYS if isinstance(content.get(key), dict)), content)
    state = {key: value for key, value in content.items() if isinstance(key, str) and isinstance(value, Tensor)}
    for key, tensor in state.items():
        if not tensor.isfinite().all():
            raise UserError(f"The tensor {key} has values that are not finite.")
    return rename_keys(state, {WRAPPER_PATTERN: ""})


@contextmanager
def _attribute_errors_to(source: str) -> Iterator[None]:
    """Raise FileError for `source` if its content cannot be converted."""
    try:
        yield
    except FileError:
        raise
    except UserError as error:
        raise FileError(source, str(error)) from None
    except KeyError as error:
        raise FileError(source, f"xraydet has no model with exactly these tensors: it lacks {error}.") from None
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:  # a value of the wrong type or shape
        raise FileError(source, f"Its content is malformed: {error}") from None
