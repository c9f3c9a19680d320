"""Checkpoints. They hold only tensors and plain values, which suffice to rebuild the model."""

from __future__ import annotations

import io
import pickle
import shlex
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import ConfigDict, Field
from torch import Tensor

from xraydet.config.base import BaseConfig, Fraction, validate_config
from xraydet.config.model import ModelConfig
from xraydet.config.schema import PreprocessConfig, ViewLayout
from xraydet.errors import FileError, UserError
from xraydet.files import StrPath, open_atomic
from xraydet.inference.content_checks import ContentLimits
from xraydet.migrations import MIGRATIONS
from xraydet.modeling import DetectionModel, build_detector
from xraydet.version import get_code_version

FORMAT = "xraydet"
FORMAT_VERSION = 2
LEGACY_MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
"""The start of a file from before torch 1.6, such as torchvision's Faster R-CNN. `weights_only` refuses it."""


class Calibration(BaseConfig):
    """The guarantee that `calibrate` gave for a model's thresholds.

    Attributes:
        false_alarm_rate: The upper bound on the fraction of benign bags that raise an alarm.
        confidence: The confidence level of that bound.
        bags: The number of calibration bags.
        views: The number of views of each bag.
        precision: The numeric precision in which the scores were computed, if it is known.
        check_colors: Whether the color check was on during calibration.
        alarms: The number of calibration bags that reach the thresholds, if it is known.
        errors: The number of those that had the status `error`, if it is known.
    """

    false_alarm_rate: Fraction
    confidence: Fraction
    bags: int
    views: int
    precision: str | None = None
    check_colors: bool = True
    alarms: int | None = None
    errors: int | None = None


class ModelMetadata(BaseConfig):
    """The description of a trained model that checkpoints and exported files share. Field names are keys in the files.

    Attributes:
        classes: The class names, in label order.
        preprocess: How an image becomes the network's input.
        thresholds: For each class, the score that raises an alarm.
        calibration: The guarantee of the thresholds, if they are calibrated.
        content_limits: The image statistics within which a scan can be cleared.
        views: The names and the number of a bag's views.
        validation_scores: For each class, the scores of a sample of its validation annotations; 0 for a missed one.
        seen: The int64 hashes of the benign images used in training or model selection, or None if they are unknown.
        settings: The config of the training run.
        code_version: The release that wrote the file.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True)

    classes: list[str] = Field(min_length=1)
    preprocess: PreprocessConfig
    thresholds: list[Fraction]
    calibration: Calibration | None = None
    content_limits: ContentLimits = Field(default_factory=ContentLimits)
    views: ViewLayout = Field(default_factory=ViewLayout)
    validation_scores: list[list[Fraction]] | None = None
    seen: Tensor | None = None
    settings: dict[str, Any] = Field(default_factory=dict)
    code_version: str = Field(default_factory=get_code_version)

    @classmethod
    def from_file_content(cls, content: dict[str, Any], path: StrPath, kind: str) -> Self:
        """Migrate the content of a file to the current format, and validate it.

        Args:
            content: The fields, with `format` and `format_version`, which are removed from it.
            path: The file, for error messages.
            kind: The noun for the file in error messages, such as "checkpoint".

        Raises:
            FileError: If the file is from another program or a newer release, or is damaged.
        """
        if content.pop("format", None) != FORMAT:
            raise FileError(path, f"It is not an xraydet {kind}.")
        version = content.pop("format_version", None)
        if version not in range(1, FORMAT_VERSION + 1):
            raise FileError(
                path, f"Its format is version {version}, and this xraydet reads 1 to {FORMAT_VERSION}. Upgrade xraydet."
            )
        try:
            for old_version in range(int(version), FORMAT_VERSION):
                content = MIGRATIONS[old_version](content)
            metadata = validate_config(cls, content)
        except (UserError, AttributeError, TypeError) as error:  # a migration may meet values of the wrong type
            raise FileError(path, f"The {kind} is damaged. {error}") from None
        num_classes = len(metadata.classes)
        if len(metadata.thresholds) != num_classes:
            raise FileError(path, f"The {kind} is damaged. It needs one threshold for each class.")
        if metadata.validation_scores is not None and len(metadata.validation_scores) != num_classes:
            raise FileError(path, f"The {kind} is damaged. It needs validation scores for each class.")
        return metadata


class Checkpoint(ModelMetadata):
    """The content of a `.pt` file.

    Attributes:
        spec: The model's config, with the defaults of all options.
        model: The state dict of the EMA, unfused.
        training: The state for resuming. Only `last.pt` has it.
    """

    spec: ModelConfig
    model: dict[str, Tensor]
    training: dict[str, Any] | None = None

    @property
    def suffix(self) -> str:
        return ".pt"

    def save(self, path: Path) -> None:
        """Write the checkpoint to `path` atomically."""
        content = {"format": FORMAT, "format_version": FORMAT_VERSION}
        content |= {key: value.to_dict() if isinstance(value, BaseConfig) else value for key, value in self}
        buffer = io.BytesIO()  # torch's file writer reports a full disk with an error that does not name the cause
        torch.save(content, buffer)
        with open_atomic(path) as file:
            file.write(buffer.getbuffer())

    @classmethod
    def load(cls, path: StrPath) -> Checkpoint:
        """Read a checkpoint onto the CPU, without running any code from it.

        Raises:
            FileError: If the file is unreadable, damaged, or not a checkpoint that this release can read.
        """
        content = read_torch_file(Path(path).expanduser())
        if not isinstance(content, dict) or "format" not in content:
            raise FileError(
                path, "It is not an xraydet checkpoint. To fine-tune another library's model, train with weights=..."
            )
        return cls.from_file_content(content, path, "checkpoint")

    def build_model(self) -> DetectionModel:
        """Return the model with its weights, in eval mode. The global RNG is left unchanged."""
        try:
            with torch.random.fork_rng(devices=[]):
                model = build_detector(self.spec, len(self.classes), pad_value=self.preprocess.pad)
        except UserError as error:
            plugins = self.settings.get("plugins")
            raise UserError(f"{error} It was trained with plugins={plugins}." if plugins else str(error)) from None
        try:
            model.load_state_dict(self.model)
        except RuntimeError as error:
            raise UserError(
                f"The checkpoint's weights do not fit the model that it describes. {error!s:.400}"
            ) from None
        return model.eval()


def read_torch_file(path: Path) -> Any:
    """Return the tensors and plain values that `torch.save` wrote to `path`, on the CPU.

    Raises:
        FileError: If the file is unreadable or damaged, or holds other objects.
    """
    try:
        with path.open("rb") as file:
            if file.read(len(LEGACY_MAGIC)) == LEGACY_MAGIC:
                raise FileError(path, _explain_conversion(path, "It is a pickle from before torch 1.6"))
        with zipfile.ZipFile(path) as archive:
            # torch.save never compresses, so nothing can be larger in memory than on disk. torch.load checks no CRC.
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                raise FileError(path, "It is a compressed archive, not a checkpoint. Extract it first.")
            if archive.testzip():
                raise zipfile.BadZipFile
        return torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise FileError(path, f"The checkpoint cannot be read: {error.strerror}.") from None
    except pickle.UnpicklingError:
        raise FileError(path, _explain_conversion(path, "It holds Python objects")) from None
    except (zipfile.BadZipFile, RuntimeError, EOFError, ValueError):
        raise FileError(path, "It is damaged, or not a checkpoint. Copy it again from its source.") from None


def _explain_conversion(path: Path, reason: str) -> str:
    """Return an error message with two lines of Python that save the state dict of the pickled model at `path`."""
    pickled_names: list[str] = []
    with suppress(ValueError, RuntimeError, pickle.UnpicklingError):
        pickled_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)  # it imports none of them
    if any(name.startswith("ultralytics.") for name in pickled_names):
        model_code = "c.get('ema') or c['model']"
        content_code = "{'model': m.state_dict(), 'names': m.names}"
    else:
        model_code = "c.get('model', c) if isinstance(c, dict) else c"
        content_code = "m if isinstance(m, dict) else m.state_dict()"
    output_path = str(path.with_name(f"{path.stem}_state.pt"))
    return (
        f"It is not an xraydet checkpoint. {reason}, and loading it could run code. If you trust it, run these two "
        "lines in a Python that has the library that made it:\n\n"
        f"import torch; c = torch.load({str(path)!r}, 'cpu', weights_only=False); m = {model_code}\n"
        f"torch.save({content_code}, {output_path!r})\n\n"
        f"Then train with {shlex.quote(f'weights={output_path}')}"
    )
