"""Time the default CPU inference against the plain fused model, on whole scans and on foreground crops.

python -m benchmarks.speed.fast_paths SCANS CHECKPOINT [CHECKPOINT ...]

The default has prepacked kernels, and for a YOLO the sparse box branch. With ONEDNN_MAX_CPU_ISA=AVX2 and
ATEN_CPU_CAPABILITY=avx2, a CPU with AVX-512 behaves like one without it.
"""

import argparse
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

import xraydet
from benchmarks.speed.timing import time_alternately
from xraydet.data.directories import walk_files
from xraydet.data.images import IMAGE_SUFFIXES
from xraydet.ops.postprocess import MIN_SCORE
from xraydet.structures import stack_images


@torch.inference_mode()
def time_checkpoint(checkpoint: Path, image_paths: list[str], *, skip_air: bool) -> list[Any]:
    """Return a table row. Both sides get the same pixels, so the row excludes what cropping itself saves."""
    predictor = xraydet.load(checkpoint, device="cpu", skip_air=skip_air)
    backend = predictor.backend
    batches = [stack_images([predictor.load_image(path).tiles[0].preprocessed.pixels]) for path in image_paths]
    functions = [
        backend.model.predict_boxes,
        lambda images: backend.infer(images, None, min(predictor.thresholds)),
        lambda images: backend.infer(images, None, MIN_SCORE),
    ]
    time_alternately(functions, batches)  # generates the kernels of each shape
    plain_ms, predict_ms, eval_ms = time_alternately(functions, batches)
    return [str(checkpoint), skip_air, plain_ms, plain_ms / predict_ms, plain_ms / eval_ms]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scans", type=Path)
    parser.add_argument("checkpoints", type=Path, nargs="+")
    parser.add_argument("--scan-count", type=int, default=12)
    options = parser.parse_args()
    image_paths = list(islice(walk_files(options.scans, IMAGE_SUFFIXES), options.scan_count))
    rows = [
        time_checkpoint(checkpoint, image_paths, skip_air=skip_air)
        for checkpoint in options.checkpoints
        for skip_air in (False, True)
    ]
    headers = ["Checkpoint", "skip_air", "Plain ms", "Speedup at the threshold", f"At {MIN_SCORE}, as in eval"]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
