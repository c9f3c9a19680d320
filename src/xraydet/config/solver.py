"""The `solver` group of a config."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_serializer,
)

from xraydet.config.base import BaseConfig, ProperFraction, StringList, flatten_config


def _validate_spec(spec: Any) -> Any:
    if not (isinstance(spec, str) or (isinstance(spec, Mapping) and "name" in spec)):
        raise ValueError("expected a name, or a name with options: {name:NAME,OPTION:VALUE}")
    return spec


def _flatten_module_names(multipliers: Any) -> Any:
    return dict(flatten_config(multipliers)) if isinstance(multipliers, Mapping) else multipliers


ComponentSpec = Annotated[str | dict[str, Any], BeforeValidator(_validate_spec)]
ModuleMultipliers = Annotated[dict[str, NonNegativeFloat], BeforeValidator(_flatten_module_names)]

AUTO_OPTIONS = ("batch_size", "lr")


class AutoValue:
    """The mark of a number that was given as `auto`. It has its value for a CPU until a run resolves it."""


class _AutoInt(int, AutoValue):
    pass


class _AutoFloat(float, AutoValue):
    pass


class SolverConfig(BaseConfig):
    """The options of optimization. conf/solver/sgd.yaml describes each one, and muon.yaml the automatic values."""

    cpu_batch_size: PositiveInt | None = None  # these two come first, since the validation of `auto` reads them
    cpu_lr: PositiveFloat | None = None
    optimizer: ComponentSpec
    epochs: PositiveInt
    batch_size: PositiveInt
    nominal_batch_size: PositiveInt | None
    lr: PositiveFloat
    final_lr_factor: NonNegativeFloat
    momentum: Annotated[float, Field(gt=0, lt=1)]
    weight_decay: NonNegativeFloat
    warmup_epochs: NonNegativeFloat
    warmup_steps: NonNegativeInt
    clip_norm: PositiveFloat
    ema_decay: ProperFraction
    ema_ramp: PositiveFloat
    patience: PositiveInt | None
    batch_norm: Literal["local", "sync", "frozen"]
    hold: ProperFraction | None = None
    max_minutes: PositiveFloat | None = None
    scheduler: ComponentSpec = "linear"
    lr_multipliers: ModuleMultipliers = Field(default_factory=dict)
    freeze: StringList = Field(default_factory=list)

    @field_validator(*AUTO_OPTIONS, mode="wrap")
    @classmethod
    def _validate_auto(cls, value: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        if value != "auto":
            return validate(value)
        cpu_value = info.data.get(f"cpu_{info.field_name}")
        if cpu_value is None:
            raise ValueError(f"it needs its value for a CPU, as in +solver.cpu_{info.field_name}=...")
        return _AutoInt(cpu_value) if isinstance(cpu_value, int) else _AutoFloat(cpu_value)

    @model_serializer(mode="wrap")
    def _serialize_auto(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Write `auto` as it was given. An option with a number has no value for a CPU, so stored runs have none."""
        values = serialize(self)
        for option in AUTO_OPTIONS:
            if isinstance(getattr(self, option), AutoValue):
                values[option] = "auto"
            else:
                values.pop(f"cpu_{option}", None)
        return values

    @property
    def accumulation_ratio(self) -> float:
        """The number of batches per update after the warm-up, before rounding."""
        return max(1.0, (self.nominal_batch_size or self.batch_size) / self.batch_size)
