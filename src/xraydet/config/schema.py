"""The types and bounds of the options of each command. `conf/` has their defaults and descriptions."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationInfo,
    field_validator,
)

from xraydet.config.augment import AugmentConfig
from xraydet.config.base import (
    DEFAULT_PAD_VALUE,
    DEFAULT_VIEW_NAMES,
    AutoBool,
    BaseConfig,
    EvaluationProtocol,
    Fraction,
    GrayLevel,
    ImageSize,
    Precision,
    ResizeMode,
    SplitName,
    StringList,
    Thresholds,
    WhiteLevel,
    flatten_config,
)
from xraydet.config.data import DataConfig
from xraydet.config.model import ModelConfig, WeightsSource
from xraydet.config.solver import SolverConfig

MIN_PARAMETER_COUNT = 10_000


class ScaleRange(BaseConfig):
    """The x and y factors by which the training scans were resized: their 1st, 50th and 99th percentiles."""

    low: tuple[PositiveFloat, PositiveFloat]
    median: tuple[PositiveFloat, PositiveFloat]
    high: tuple[PositiveFloat, PositiveFloat]

    def rescale_for_input_size(self, ratio: float) -> "ScaleRange":
        """Return the range for an input that is `ratio` times as large.

        A smaller input is a request to run faster, at a smaller scale. A larger one only widens the range.
        """
        factors = {"low": min(ratio, 1), "median": min(ratio, 1), "high": ratio}
        return ScaleRange.model_validate({key: [factors[key] * scale for scale in scales] for key, scales in self})


class PreprocessConfig(BaseConfig):
    """The conversion of a scan to the network's input. A checkpoint stores it.

    Attributes:
        size: The height and width of the input in pixels.
        resize: `letterbox` keeps the aspect ratio, and `stretch` does not.
        white_level: The value of air in 16-bit scans. None estimates it from each scan.
        skip_air: Whether the network runs only on the foreground crop.
        pad: The gray level of the padding.
        scale_range: The resize factors of the training scans, if they are known.
        tiling: Whether a scan outside `scale_range` is split into tiles at the training scale.
        flip_tta: Whether each input also runs mirrored, and the detections of both passes are merged.
    """

    size: ImageSize
    resize: ResizeMode = "letterbox"
    white_level: WhiteLevel = None
    skip_air: bool = False
    pad: GrayLevel = DEFAULT_PAD_VALUE
    scale_range: ScaleRange | None = None
    tiling: bool = True
    flip_tta: bool = False


class ViewLayout(BaseConfig):
    """The grouping of scans into bags.

    Attributes:
        names: The file name suffixes that mark the views of one bag.
        count: The number of views that a bag needs to be cleared.
    """

    names: list[str] = Field(default_factory=lambda: list(DEFAULT_VIEW_NAMES))
    count: PositiveInt = 1

    def override_names(self, names: Sequence[str] | None) -> "ViewLayout":
        """Return the layout for the user's view `names`. None changes nothing, and [] makes each scan a bag."""
        if names is None:
            return self
        return ViewLayout(names=list(names), count=min(self.count, max(len(names), 1)))

    def require_count(self, count: int) -> "ViewLayout":
        """Return the layout in which a bag needs at least `count` views."""
        return ViewLayout(names=self.names, count=max(self.count, count))


class CommandConfig(BaseConfig):
    """The options of every command.

    Some options apply only if the user set them, such as `solver.epochs` with `resume`. A config therefore records its
    overrides, in private attributes that no file stores.
    """

    output_dir: str
    plugins: StringList

    _override_keys: frozenset[str] = PrivateAttr(frozenset())
    _composed_values: dict[str, Any] | None = PrivateAttr(None)
    _generated_output_dir: str | None = PrivateAttr(None)

    def record_override_keys(self, override_keys: frozenset[str], generated_output_dir: str | None) -> None:
        """Record how this config was composed. The arguments are those attributes of its `Composition`."""
        self._override_keys = override_keys
        self._composed_values = dict(flatten_config(self.to_dict()))
        self._generated_output_dir = generated_output_dir

    def get_override_keys(self) -> frozenset[str]:
        """Return the dotted keys and the groups that the user set, by an override or later by `model_copy`.

        In a config that was constructed directly, these are the keys of all its arguments.
        """
        if self._composed_values is None:
            return frozenset(key for key, _ in flatten_config(self.model_dump(exclude_unset=True, warnings=False)))
        values = flatten_config(self.to_dict())
        return self._override_keys | {key for key, value in values if value != self._composed_values.get(key)}

    def has_generated_output_dir(self) -> bool:
        """Return whether `output_dir` is still the timestamped default."""
        return self.output_dir == self._generated_output_dir

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a copy in which the options in `update` count as overrides, even if their values are unchanged."""
        copy = super().model_copy(update=update, deep=deep)
        # A group is excluded, so that only its changed options count.
        copy._override_keys |= {
            key for key, value in (update or {}).items() if not isinstance(value, BaseConfig | dict)
        }
        return copy


class PreprocessOverrides(BaseConfig):
    """Changes to a trained model's preprocessing. None keeps the stored value."""

    image_size: ImageSize | None = None
    skip_air: bool | None = None
    white_level: WhiteLevel = None
    tiling: bool | None = None
    flip_tta: bool | None = None

    def override_preprocess_config(self, stored: PreprocessConfig) -> PreprocessConfig:
        """Return `stored` with these changes. A new `image_size` also adapts its scale range."""
        changes: dict[str, Any] = {
            "size": self.image_size,
            "skip_air": self.skip_air,
            "white_level": self.white_level,
            "tiling": self.tiling,
            "flip_tta": self.flip_tta,
        }
        if self.image_size and stored.scale_range:
            ratio = min(new / old for new, old in zip(self.image_size, stored.size, strict=True))
            changes["scale_range"] = stored.scale_range.rescale_for_input_size(ratio)
        return stored.model_copy(update={key: value for key, value in changes.items() if value is not None})


class InferenceConfig(PreprocessOverrides):
    """The options for running a trained model."""

    device: str = "auto"
    precision: Precision = "auto"
    compile: bool = False
    cuda_graphs: AutoBool = "auto"
    check_colors: bool = True
    views: StringList | None = None


class PredictorConfig(InferenceConfig):
    """The options of `xraydet.load`."""

    threshold: Thresholds = None
    nms_iou: Fraction | None = None


class TrainConfig(CommandConfig):
    """The options of `xraydet train`."""

    name: str | None
    model: ModelConfig
    data: DataConfig
    augment: AugmentConfig
    solver: SolverConfig
    image_size: ImageSize
    resize: ResizeMode
    skip_air: bool
    pad: GrayLevel = DEFAULT_PAD_VALUE
    seed: Annotated[int, Field(ge=0, lt=2**63)]
    weights: WeightsSource | None
    resume: str | None
    device: str
    precision: Literal[Precision, "mixed"]
    devices: PositiveInt
    workers: NonNegativeInt | None
    cache_gb: NonNegativeFloat
    augment_on_device: AutoBool
    compile: AutoBool
    cuda_graphs: AutoBool = "auto"
    validate_every: PositiveInt
    calibration_share: Fraction = 0
    save_minutes: NonNegativeFloat
    protocol: EvaluationProtocol
    test: bool
    plots: bool
    callbacks: list[str | dict[str, Any]] = Field(default_factory=list)

    @property
    def inference_precision(self) -> Precision:
        """The precision of validation. `mixed` differs from `auto` only in training steps."""
        return "auto" if self.precision == "mixed" else self.precision

    @property
    def preprocess(self) -> PreprocessConfig:
        """The preprocessing that the run's checkpoints store, without the measured scale range."""
        return PreprocessConfig(
            size=self.image_size,
            resize=self.resize,
            white_level=self.data.white_level,
            skip_air=self.skip_air,
            pad=self.pad,
        )


class EvalConfig(CommandConfig, PredictorConfig):
    """The options of `xraydet eval`."""

    name: str | None
    checkpoint: str | None
    predictions: str | None
    first_category_id: Literal[0, 1] | None
    image_ids: Literal["auto", "dataset", "stem"]
    classes: StringList | None
    params: int | None = None
    gflops: PositiveFloat | None = None
    latency_ms: PositiveFloat | None = None
    data: dict[str, Any]
    split: SplitName
    protocol: EvaluationProtocol
    min_score: Fraction
    devices: PositiveInt
    difficult: bool
    novel: bool = True
    plots: bool

    @field_validator("params", mode="before")
    @classmethod
    def _require_parameter_count(cls, value: Any) -> Any:
        if isinstance(value, int | float) and value < MIN_PARAMETER_COUNT:
            raise ValueError("give the number of parameters, not millions, as in params=25.8e6")
        return int(value) if isinstance(value, float) and value.is_integer() else value


class PredictConfig(CommandConfig, PredictorConfig):
    """The options of `xraydet predict`."""

    checkpoint: str
    source: StringList
    view_count: PositiveInt | None
    watch: bool
    timeout_seconds: PositiveFloat
    summary_minutes: PositiveFloat
    draw: bool
    tdr: bool
    coco: bool
    first_category_id: Literal[0, 1]


class CalibrateConfig(CommandConfig, InferenceConfig):
    """The options of `xraydet calibrate`."""

    checkpoint: str
    data: dict[str, Any]
    split: Literal["train", "val"]
    source: StringList | None
    false_alarm_rate: Annotated[float, Field(gt=0, lt=1)]
    confidence: Annotated[float, Field(ge=0.5, lt=1)]
    accept_collapse: bool


class ExportConfig(CommandConfig, PreprocessOverrides):
    """The options of `xraydet export`."""

    checkpoint: str
    format: Literal["onnx", "openvino", "tensorrt"]
    precision: Literal["auto", "fp32", "fp16", "int8"]
    threshold: Thresholds
    data: dict[str, Any]
    source: StringList | None
    scans: Annotated[int, Field(ge=1, le=10_000)]


class AuditConfig(CommandConfig, InferenceConfig):
    """The options of `xraydet audit`.

    Attributes:
        checkpoint: The model that ranks suspect annotations. None audits only the files.
        split: The split to rank. None ranks all.
        data: A `DataConfig` if `checkpoint` is None. Otherwise plain values, which may override the run's dataset.
    """

    checkpoint: Annotated[str, Field(min_length=1)] | None = None
    split: SplitName | None = None
    data: Annotated[dict[str, Any] | DataConfig, Field(union_mode="left_to_right")]

    @field_validator("data", mode="before")
    @classmethod
    def _select_data_type(cls, values: Any, info: ValidationInfo) -> Any:
        return values if info.data.get("checkpoint") else DataConfig.model_validate(values)


class ProfileConfig(TrainConfig):
    """The options of `xraydet profile`. It accepts a whole experiment, but uses only the model and its input size."""

    data: dict[str, Any]  # type: ignore[assignment]
    checkpoint: str | None
    classes: PositiveInt | None
    repeats: PositiveInt


class ExplainConfig(CommandConfig):
    """The options of `xraydet explain`."""

    checkpoint: StringList
    source: StringList
    device: str
    white_level: WhiteLevel
    method: Literal["gradcam", "pooled_gradcam", "features"]
    layers: StringList
    classes: StringList | None
    threshold: Fraction | None
    detections: PositiveInt
