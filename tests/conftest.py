import io
from contextlib import chdir, redirect_stdout

import pytest
import torch
from hypothesis import settings
from pycocotools.coco import COCO

from tests.helpers import FORMAT_1_CHECKPOINT, get_tiny_overrides, load_json, run_command

SLOWEST_FILES = {"test_ranks", "test_export", "test_docs", "test_training", "test_app", "test_api"}

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Run the slowest files first, so that the xdist workers finish together."""
    items.sort(key=lambda item: item.path.stem not in SLOWEST_FILES)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XRAYDET_DATA", raising=False)
    yield
    check_coco_results(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def _check_coco_results_of_fixtures(tmp_path_factory):
    yield
    check_coco_results(tmp_path_factory.getbasetemp())


def check_coco_results(directory):
    """Load every `coco_results.json` under `directory` with pycocotools."""
    for path in directory.rglob("coco_results.json"):
        try:
            load_with_pycocotools(path)
        except Exception as error:
            error.add_note(f"pycocotools cannot load {path}")
            raise


def load_with_pycocotools(path):
    """Load COCO results against a ground truth that has their image ids, as `COCO.loadRes` requires."""
    results = load_json(path)
    if results == []:  # `COCO.loadRes` raises IndexError for an empty list.
        return
    ground_truth = COCO()
    images = [{"id": image_id} for image_id in {result["image_id"] for result in results}]
    ground_truth.dataset = {"images": images, "categories": []}
    with redirect_stdout(io.StringIO()):
        ground_truth.createIndex()
        loaded_results = ground_truth.loadRes(str(path)).anns.values()
    assert len(loaded_results) == len(results)
    assert all({"category_id", "score", "bbox", "area"} <= result.keys() for result in loaded_results)


@pytest.fixture(params=["yolo", "detr"], scope="session")
def family(request):
    return request.param


@pytest.fixture(scope="session")
def trained(family, tmp_path_factory):
    """The directory of a finished tiny run. Tests must not change it."""
    directory = tmp_path_factory.mktemp(family)
    with chdir(directory):
        run_command("train", *get_tiny_overrides(family), "test=true", "plots=true", "output_dir=run")
    return directory / "run"


@pytest.fixture(scope="session")
def screening_checkpoint(tmp_path_factory):
    """The weights of FORMAT_1_CHECKPOINT, with the statistics of 256-pixel scans at size 128. Read-only."""
    directory = tmp_path_factory.mktemp("screening")
    model = ["experiment=demo", "model.backbone.scale=t", "image_size=128", f"weights={FORMAT_1_CHECKPOINT}"]
    data = [f"data.root={directory}/data", "data.train=48", "data.val=32", "data.test=0"]
    solver = ["solver.epochs=1", "solver.lr=1e-9", "solver.batch_norm=frozen"]
    run_command("train", *model, *data, *solver, "device=cpu", "plots=false", f"output_dir={directory}/run")
    return directory / "run" / "best.pt"
