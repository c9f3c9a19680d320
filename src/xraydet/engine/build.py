"""Building a `Trainer` and its parts from a config."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from xraydet.acceleration.runtime import Runtime
from xraydet.checkpoint import Checkpoint, ModelMetadata
from xraydet.config.schema import TrainConfig
from xraydet.data import Split
from xraydet.data.batch_dataset import TrainBatchDataset
from xraydet.data.cache import ResizedImageCache
from xraydet.data.classes import map_class_indices
from xraydet.data.fingerprints import compute_calibration_mask, hash_benign_images
from xraydet.data.loader import TrainLoader
from xraydet.data.transforms import build_transform_pipeline
from xraydet.data.transforms.device import DeviceAugmenter
from xraydet.data.views import infer_view_layout
from xraydet.data.workers import limit_worker_count
from xraydet.distributed import get_local_world_size, get_world_size, is_main_process
from xraydet.engine import auto_options, device_scaling
from xraydet.engine.callbacks import Callback
from xraydet.engine.callbacks.checkpointer import Checkpointer
from xraydet.engine.callbacks.console_logger import ConsoleLogger
from xraydet.engine.callbacks.early_stopping import EarlyStopping
from xraydet.engine.callbacks.hard_negative_miner import HardNegativeMiner
from xraydet.engine.callbacks.metric_logger import MetricLogger
from xraydet.engine.callbacks.tensorboard import TensorBoardLogger
from xraydet.engine.callbacks.time_budget import TimeBudget
from xraydet.engine.callbacks.validation import Validator
from xraydet.engine.initialization import build_initial_model
from xraydet.engine.trainer import LAST_CHECKPOINT, Trainer, TrainerState
from xraydet.engine.training_engine import build_training_engine
from xraydet.errors import UserError
from xraydet.inference.statistics import measure_content_limits, measure_scale_range
from xraydet.modeling import DetectionModel
from xraydet.ops.postprocess import MIN_SCORE
from xraydet.registry import CALLBACKS, META_ARCHITECTURES, Spec
from xraydet.solver.batch_norm import STATISTICS_BATCH_COUNT


def validate_components(config: TrainConfig) -> None:
    """Raise UserError for an invalid callback, transform or model spec, without reading any data."""
    for spec in config.callbacks:
        CALLBACKS.resolve_spec(spec)
    transform_pipeline = build_transform_pipeline(config.augment.transforms)
    if config.augment_on_device is True:
        transform_pipeline.get_pixel_transforms()
    META_ARCHITECTURES.resolve_spec(config.model.to_spec())


def build_trainer(
    config: TrainConfig,
    train_split: Split,
    val_split: Split,
    output_directory: Path,
    *,
    start_time: float,
    test_split: Split | None = None,
) -> Trainer:
    """Return a trainer for a new run, or for the run in `output_directory` if that has a last.pt.

    Building a new model seeds the global RNG with `config.seed`. Every rank must call this.

    Args:
        config: The config of the run. The trainer's has numbers in place of the solver's automatic values.
        train_split: The images to train on.
        val_split: The images that select best.pt.
        output_directory: The run directory.
        start_time: When the command started, by `time.time()`. `solver.max_minutes` counts from then.
        test_split: A split that the caller evaluates afterwards, so that the time budget reserves time for it.
    """
    runtime = Runtime.from_options(config.device, config.inference_precision, config.cuda_graphs)
    user_callbacks = build_user_callbacks(config.callbacks)
    class_names = list(train_split.class_names)
    last = _load_last_checkpoint(output_directory, class_names)
    model, inherited_hashes = (last.build_model(), last.seen) if last else build_initial_model(config, class_names)
    stored_state = last.training["state"] if last and last.training else {}

    config = device_scaling.resolve_solver_config(config, runtime, model, train_split, val_split)
    dataset = _build_dataset(config, runtime, model, train_split)
    completed_steps = stored_state.get("epoch", 0) * dataset.steps_per_epoch + stored_state.get("position", 0)
    compile = auto_options.should_compile(config, runtime, model, len(dataset) - completed_steps)
    validator = Validator(val_split, ~compute_calibration_mask(val_split, config.calibration_share))
    seen_image_hashes = _collect_seen_image_hashes(train_split, validator, inherited_hashes)
    with ThreadPoolExecutor(1) as executor:  # The scans are measured while the optimizers import their modules.
        metadata = executor.submit(_build_metadata, config, train_split, seen_image_hashes, last)
        engine = build_training_engine(
            model,
            config.solver,
            runtime.resolve_training_precision(config.precision),
            steps_per_epoch=dataset.steps_per_epoch,
            seed=config.seed,
            compile=compile,
        )
        loader = _build_loader(config, runtime, dataset, compile=compile)

    evaluation_sizes = [len(split) for split in (val_split, test_split) if split is not None]
    evaluation_sizes[0] += STATISTICS_BATCH_COUNT * config.solver.batch_size  # for `Trainer.prepare_ema_model`
    if stored_state.get("best_epoch"):  # if it stays the best, its predictions have to be computed again
        evaluation_sizes.append(len(val_split))
    time_budget = TimeBudget(config.solver.max_minutes, start_time, val_split, evaluation_sizes)
    early_stopping = EarlyStopping(config.solver.patience)
    miner = HardNegativeMiner(config.augment)
    checkpointer = Checkpointer(
        train_fingerprint=train_split.compute_fingerprint(),
        validator=validator,
        early_stopping=early_stopping,
        time_budget=time_budget,
        miner=miner,
        user_callbacks=user_callbacks,
    )
    # The order matters: losses are checked before validation, and flushed before TensorBoard is.
    console_logger = ConsoleLogger(validator, early_stopping, is_compiled=compile)
    callbacks = [MetricLogger(), console_logger, validator, early_stopping, time_budget, miner]
    if is_main_process():
        callbacks.append(TensorBoardLogger(validator))

    trainer = Trainer(
        config=config,
        output_directory=output_directory,
        engine=engine,
        loader=loader,
        callbacks=[*callbacks, *user_callbacks.values(), checkpointer],
        state=TrainerState(),
        metadata=metadata.result(),
        inference_runtime=runtime,
    )
    if last:
        checkpointer.restore_run(trainer, last)
    return trainer


def build_user_callbacks(specs: Sequence[Spec]) -> dict[str, Callback]:
    """Return the callbacks that `specs` select, by name. A repeated name gets its index, as in `name#2`."""
    callbacks: dict[str, Callback] = {}
    for index, spec in enumerate(specs):
        name = CALLBACKS.resolve_spec(spec)["name"]
        callback = CALLBACKS.build(spec)
        if not isinstance(callback, Callback):
            raise UserError(
                f"The callback '{name}' has the type {type(callback).__name__}. Derive it from xraydet.engine.Callback."
            )
        callbacks[f"{name}#{index}" if name in callbacks else name] = callback
    return callbacks


def _load_last_checkpoint(output_directory: Path, class_names: list[str]) -> Checkpoint | None:
    """Return the checkpoint to resume from, or None for a new run."""
    path = output_directory / LAST_CHECKPOINT
    if not path.exists():
        return None
    last = Checkpoint.load(path)
    if last.training is None:
        raise UserError(f"{path} holds no training state. Start a new run from it with weights=...")
    if map_class_indices(last.classes, "the run", class_names).tolist() != list(range(len(class_names))):
        raise UserError(f"The dataset's classes have changed their order. Restore it: {', '.join(last.classes)}.")
    return last


def _build_dataset(config: TrainConfig, runtime: Runtime, model: DetectionModel, split: Split) -> TrainBatchDataset:
    """Return the batches of a run whose images are either on the device or in `cache_gb` of shared memory."""
    batch_size = config.solver.batch_size
    if batch_size % get_world_size():
        raise UserError(f"solver.batch_size={batch_size} is the total, and must divide among {get_world_size()} ranks.")
    augment_on_device = device_scaling.should_augment_on_device(config, runtime, model, split)
    cache_bytes = 0 if augment_on_device else config.cache_gb * 1e9 / get_local_world_size()
    return TrainBatchDataset(
        ResizedImageCache(split, config.preprocess, cache_bytes),
        config.augment,
        batch_size=batch_size,
        epochs=config.solver.epochs,
        seed=config.seed,
        benign_share=config.data.benign_share,
        augment_on_device=augment_on_device,
    )


def _build_loader(config: TrainConfig, runtime: Runtime, dataset: TrainBatchDataset, *, compile: bool) -> TrainLoader:
    workers = limit_worker_count(auto_options.resolve_worker_count(config, runtime), dataset.transform_pipeline)
    augmenter = None
    if dataset.thumbnails:
        pixel_transforms = dataset.transform_pipeline.get_pixel_transforms()
        augmenter = DeviceAugmenter(dataset.thumbnails, pixel_transforms, runtime.device, compile=compile)
    return TrainLoader(dataset, runtime.device, workers=workers, device_augmenter=augmenter)


def _collect_seen_image_hashes(
    train_split: Split, validator: Validator, inherited_hashes: Tensor | None
) -> Tensor | None:
    """Return the hashes of the benign images that train or select the model, including `inherited_hashes`.

    None means unknown, and propagates.
    """
    if inherited_hashes is None:
        return None
    train_hashes = hash_benign_images(train_split)
    val_hashes = hash_benign_images(validator.split, validator.model_selection_mask)
    return torch.from_numpy(np.union1d(inherited_hashes, np.concatenate([train_hashes, val_hashes])))


def _build_metadata(
    config: TrainConfig, train_split: Split, seen_image_hashes: Tensor | None, last: Checkpoint | None
) -> ModelMetadata:
    """Measure the statistics of the training images, unless `last` has them for the same labels."""
    stored_fingerprint = last.training["data"] if last and last.training else None
    if last and last.preprocess.scale_range and stored_fingerprint == train_split.compute_fingerprint():
        preprocess = last.preprocess
        content_limits = last.content_limits
    else:
        scale_range = measure_scale_range(train_split, config.preprocess)
        preprocess = config.preprocess.model_copy(update={"scale_range": scale_range})
        content_limits = measure_content_limits(train_split, preprocess)
    threshold = last.training["state"]["threshold"] if last and last.training else MIN_SCORE
    return ModelMetadata(
        classes=list(train_split.class_names),
        preprocess=preprocess,
        thresholds=[threshold] * len(train_split.class_names),
        content_limits=content_limits,
        views=infer_view_layout(train_split, config.data.views),
        validation_scores=last.validation_scores if last else None,
        seen=seen_image_hashes,
        settings=config.to_dict(),
    )
