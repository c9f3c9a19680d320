"""What every source of weights is converted to."""

from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from xraydet.checkpoint import Checkpoint
from xraydet.config.model import ModelConfig
from xraydet.modeling import DetectionModel, build_detector

StateDict = dict[str, Tensor]


@dataclass(frozen=True)
class Architecture:
    """The xraydet model that computes the same function as another library's.

    Attributes:
        model_name: The closest choice of the config group `model`.
        stages: For each stage of that choice, its name and the options that determine its tensors.
        options: The values that replace those, by keys such as "backbone.scale".
        family_stages: The stages that a model with another backbone must have to take these weights.
        settings: Further options of the meta-architecture.
    """

    model_name: str
    stages: dict[str, dict[str, Any]]
    options: dict[str, Any] = field(default_factory=dict)
    family_stages: tuple[str, ...] = ("head",)
    settings: dict[str, Any] = field(default_factory=dict)

    def get_stage_spec(self, stage_name: str) -> dict[str, Any]:
        """Return the entry of `stages` with `options` applied."""
        prefix = f"{stage_name}."
        changes = {key.removeprefix(prefix): value for key, value in self.options.items() if key.startswith(prefix)}
        return self.stages[stage_name] | changes

    def format_overrides(self) -> str:
        """Return the command-line overrides that select this architecture."""
        overrides = [f"model={self.model_name}"]
        for key, value in self.options.items():
            stage_name, option = key.split(".")
            if value != self.stages[stage_name].get(option):
                overrides.append(f"model.{key}={value}")
        return " ".join(overrides)

    def build_meta_model(self, num_classes: int) -> DetectionModel:
        """Return the model on the meta device, where its tensors have shapes but no storage."""
        config = ModelConfig.model_validate(self.settings | {name: self.get_stage_spec(name) for name in self.stages})
        with torch.device("meta"):
            return build_detector(config, num_classes)


@dataclass(frozen=True)
class PretrainedWeights:
    """A model's tensors under xraydet's keys.

    Attributes:
        spec: The config of the model that the tensors belong to.
        state: Its state dict.
        class_names: The names of its classes, or None if the source has none.
        seen: The hashes of the benign scans that shaped the weights, or None if they are unknown.
        architecture: For another library's weights, the equivalent model. None for a checkpoint, like `meta_model`.
        meta_model: That model, without storage.
    """

    spec: ModelConfig
    state: StateDict
    class_names: list[str] | None
    seen: Tensor | None
    architecture: Architecture | None = None
    meta_model: DetectionModel | None = None

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        return cls(checkpoint.spec, checkpoint.model, checkpoint.classes, checkpoint.seen)
