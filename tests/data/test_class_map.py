"""`data.class_map`, and the data options that a command inherits from a model's training."""

from pathlib import Path

import numpy as np
import pytest

from tests.data import formats
from tests.helpers import (
    FORMAT_1_CHECKPOINT,
    build_dataset,
    get_error_message,
    load_json,
    load_train_config,
    run_command,
)
from xraydet.checkpoint import Checkpoint
from xraydet.config.data import DataConfig
from xraydet.data.classes import DROPPED_LABEL, map_class_indices
from xraydet.errors import UserError
from xraydet.evaluation.relabeling import merge_thresholds, relabel_detections
from xraydet.export.exporter import _select_portable_settings
from xraydet.files import write_yaml
from xraydet.migrations import FORMAT_2_GROUP_OPTIONS
from xraydet.structures import Detections
from xraydet.workflows.profile import _infer_num_classes
from xraydet.workflows.resume import find_resumed_config
from xraydet.workflows.run_data import resolve_data_config

ROOT = Path("data")
CLASS_MAP = {"Folding_Knife": "Knife", "straight_knife": "Knife", "Scissor": None}
BOX = (10, 8, 30, 24)


def write_dataset(layout="coco roboflow"):
    contents = {
        "1": ("train", [("Folding_Knife", *BOX)]),
        "2": ("test", [("Folding_Knife", *BOX), ("Straight_Knife", *BOX), ("Utility_Knife", *BOX)]),
        "3": ("test", [("Scissor", *BOX)]),
        "4": ("test", []),
    }
    formats.WRITERS_WITH_SPLITS[layout](ROOT, contents)


def resolve_selected_data(training_values, name="yolo", **overrides):
    """Return the data config of `eval data=NAME`, for a model that was trained with `training_values`."""
    model = Checkpoint.model_construct(classes=["Knife"], settings={"data": {"name": "yolo", **training_values}})
    values = DataConfig(name=name, root="data").to_dict() | overrides
    return resolve_data_config(values, frozenset(f"data.{key}" for key in overrides), Path("run"), model)


def test_exported_settings_pass_on_the_split_options_without_the_root():
    options = {"split_seed": 3, "folds": 4, "fold": 1, "class_map": {"Gun": None}}
    settings = _select_portable_settings({"data": {"name": "yolo", "root": "/private", **options}})
    assert "root" not in settings["data"]
    assert resolve_selected_data(settings["data"]).to_dict().items() >= options.items()


def test_profile_sizes_the_head_for_the_mapped_classes():
    formats.write_opixray(ROOT, formats.make_contents(5))
    values = DataConfig(name="opixray", root=str(ROOT)).to_dict()
    assert _infer_num_classes(values) == 5
    assert _infer_num_classes(values | {"class_map": {"Scissor": None}}) == 4


def test_class_map_merges_and_drops_classes():
    write_dataset()
    split = build_dataset("coco", ROOT, class_map=CLASS_MAP).get_split("test")
    assert split.count_annotations_per_class() == {"Knife": 1, "Utility_Knife": 1, "Multi-tool_Knife": 0}
    assert split.categories[0] == {1: 0, 5: 0, 7: None, 8: 1, 90: 2}
    assert split.has_threat.tolist() == [True, True, False]
    assert split.get_annotated_indices().tolist() == [0]


def test_class_map_corrects_a_name_that_the_class_list_lacks():
    formats.write_opixray(ROOT, {"1": ("train", []), "2": ("test", [("Scisor", *BOX)])})
    split = build_dataset("opixray", ROOT, class_map={"Scisor": "Scissor"}).get_split("test")
    assert split.count_annotations_per_class() == dict.fromkeys(formats.CLASS_NAMES, 0) | {"Scissor": 1}


@pytest.mark.parametrize(
    ("class_map", "message"),
    [
        ({"Scisor": None}, "unknown class 'Scisor'. Did you mean 'Scissor'"),
        (dict.fromkeys(formats.CLASS_NAMES), "drops every class"),
        ({"Scissor": "a", "scissor": "b"}, "names a class twice"),
    ],
)
def test_invalid_class_map_is_refused(class_map, message):
    write_dataset("opixray")
    with pytest.raises(UserError, match=message):
        build_dataset("opixray", ROOT, class_map=class_map)


def test_class_map_accepts_dictionary_and_dotted_overrides():
    expected = {"Multi-tool_Knife": "Knife", "Hammer": None}
    for overrides in (
        ["+data.class_map={Multi-tool_Knife:Knife,Hammer:null}"],
        ["+data.class_map.Multi-tool_Knife=Knife", "+data.class_map.Hammer=null"],
    ):
        assert load_train_config("data=yolo", *overrides).data.class_map == expected


def test_model_classes_are_mapped_only_if_the_dataset_lacks_them():
    class_map = {"a": "b", "b": "c", "d": None}
    labels = map_class_indices(["c", "b", "a", "d"], "the model", ["b", "c"], class_map=class_map)
    assert labels.tolist() == [1, 0, 0, DROPPED_LABEL]


def test_merged_classes_leave_no_duplicate_boxes():
    boxes = np.array([BOX, BOX, BOX, (50, 8, 70, 24), BOX], np.float32)
    detections = Detections(boxes, np.array([0.9, 0.8, 0.7, 0.6, 0.5]), np.array([0, 1, 2, 1, 3]))
    relabeled = relabel_detections(detections, np.array([0, 0, 1, DROPPED_LABEL]))
    assert relabeled.scores.tolist() == [0.9, 0.7, 0.6]
    assert relabeled.labels.tolist() == [0, 1, 0]


@pytest.mark.parametrize("thresholds", [[0.25, 0.7], [0.001, 1]])
def test_merged_classes_keep_their_alarms(thresholds):
    scores = np.linspace(1, 0.05, 20, dtype=np.float32).repeat(2)
    boxes = np.arange(40)[:, None] * 100 + np.array(BOX)
    detections = Detections(boxes, scores, np.tile([0, 1], 20))
    labels = np.array([0, 0])
    relabeled = relabel_detections(detections, labels, thresholds)
    alarm_boxes = relabeled.filter_by_score(merge_thresholds(thresholds, labels)).boxes
    assert sorted(alarm_boxes.tolist()) == detections.filter_by_score(thresholds).boxes.tolist()
    assert (np.diff(relabeled.scores) <= 0).all()


def test_eval_maps_the_classes_of_model_and_dataset():
    write_dataset("opixray")
    arguments = ["eval", f"checkpoint={FORMAT_1_CHECKPOINT}", "data=opixray", f"data.root={ROOT}", "split=test"]
    assert "+data.class_map={" in get_error_message(*arguments)
    dropped_name, *merged_names = Checkpoint.load(FORMAT_1_CHECKPOINT).classes
    class_map = dict.fromkeys([dropped_name, *formats.CLASS_NAMES], "null")
    class_map |= dict.fromkeys([*merged_names, "Utility_Knife"], "Threat")
    entries = ",".join(f"{name}:{new_name}" for name, new_name in class_map.items())
    run_command(*arguments, f"+data.class_map={{{entries}}}", "plots=false", "output_dir=out")
    metrics = load_json("out/metrics.json")
    assert list(metrics["per_class"]) == ["Threat"]
    assert metrics["screening"]["benign_bags"] == 1


def test_selected_dataset_inherits_the_splitting_options_unless_overridden():
    training_values = {"split_seed": 3, "group_duplicates": True, "group_by": "day.", "folds": 5, "fold": 4}
    assert resolve_selected_data(training_values).to_dict().items() >= training_values.items()
    config = resolve_selected_data(training_values, split_seed=0, folds=None)
    assert (config.split_seed, config.folds, config.fold) == (0, None, 0)
    config = resolve_selected_data(training_values, name="voc")
    assert (config.split_seed, config.group_by, config.folds) == (3, None, None)


def test_model_of_format_1_keeps_its_kind_of_split_but_not_its_leniency():
    config = resolve_selected_data({"root": "elsewhere"})
    assert (config.group_duplicates, config.crowd, config.exif_frame) == (False, None, None)


def test_stored_class_map_applies_before_that_of_the_user():
    training_values = {"class_map": {"Folding_Knife": "Knife", "Hammer": None}}
    assert resolve_selected_data(training_values).class_map == training_values["class_map"]
    assert resolve_selected_data(training_values, class_map=None).class_map is None
    config = resolve_selected_data(training_values, class_map={"Knife": "Blade"})
    assert config.class_map == {"Folding_Knife": "Blade", "Hammer": None, "Knife": "Blade"}


def test_run_of_format_1_resumes_automatically_with_its_own_options():
    config = load_train_config("data=yolo", "resume=auto", "output_dir=run")
    stored_values = config.to_dict()
    for option in FORMAT_2_GROUP_OPTIONS["data"]:
        del stored_values["data"][option]
    write_yaml(Path("run/config.yaml"), stored_values)
    resumed = find_resumed_config(config, frozenset({"data"}))
    assert (resumed.data.group_duplicates, resumed.data.crowd) == (False, "ignore")
    with pytest.raises(UserError, match=r"trained with data\.group_duplicates=False"):
        find_resumed_config(config, frozenset({"data.group_duplicates"}))
