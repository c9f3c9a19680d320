"""The composition of experiments, groups and nested options."""

from functools import reduce
from operator import getitem
from pathlib import Path

import pytest

import xraydet
from tests.helpers import get_error_message, write_file
from xraydet.config.compose import CONFIG_DIRECTORY
from xraydet.config.model import STAGE_NAMES
from xraydet.config.overrides import has_sweep_override, quote_override
from xraydet.files import read_yaml, write_yaml
from xraydet.modeling import META_ARCHITECTURES

INNER_IOU_SPEC = {"name": "inner_iou", "ratio": 0.8}


def list_choices(group):
    return sorted(path.stem for path in (CONFIG_DIRECTORY / group).glob("*.yaml"))


def list_group_overrides(experiment):
    """Return lists of overrides that together select every choice that the experiment's own values could break.

    Composition is slow, so each list replaces several groups at once, and an experiment that sets no option of the
    model gets only one choice from each group.
    """
    own_values = read_yaml(CONFIG_DIRECTORY / "experiment" / f"{experiment}.yaml")
    is_exhaustive = "model" in own_values
    groups = [f"model/{stage}" for stage in STAGE_NAMES] + ["data", "augment", "solver"]
    if experiment.startswith("faster_rcnn"):
        groups.remove("model/head")  # its RoI head is no choice of that group
    choices = {group: list_choices(group) for group in groups}
    row_count = max(map(len, choices.values())) if is_exhaustive else 1
    offset = list_choices("experiment").index(experiment)
    rows = [
        [f"{group}={names[(offset + index) % len(names)]}" for group, names in choices.items()]
        for index in range(row_count)
    ]
    model_names = list_choices("model")
    return rows + [
        [f"model={name}"] for name in (model_names if is_exhaustive else [model_names[offset % len(model_names)]])
    ]


@pytest.mark.parametrize("experiment", list_choices("experiment"))
def test_experiment_accepts_other_group_choices(experiment):
    for overrides in list_group_overrides(experiment):
        config = xraydet.load_config([f"experiment={experiment}", *overrides])
        META_ARCHITECTURES.resolve_spec(config.model.to_spec())


def test_experiment_option_applies_only_to_its_component():
    def load_head_spec(*overrides):
        return xraydet.load_config(overrides, config_dir="mine").model.head

    write_file("mine/model/head/custom.yaml", "name: custom\nclass_weight: 3.0")
    write_file("mine/experiment/derived.yaml", "# @package _global_\ndefaults: [yolo11_ors_plus, _self_]\nseed: 1")
    assert load_head_spec("experiment=rpr_detr_plus")["matchability"] is True
    assert load_head_spec("experiment=rpr_detr_plus")["dense_weight"] == 1
    assert load_head_spec("experiment=rpr_detr_opixray")["dense_weight"] == 0
    assert load_head_spec("experiment=derived", "model=yolo11n")["class_weight"] == 2
    assert load_head_spec("experiment=yolo11_ors_plus", "model.head.class_weight=4")["class_weight"] == 4
    assert load_head_spec("experiment=yolo11_ors_plus", "model=rtdetr_r18") == load_head_spec("model=rtdetr_r18")
    assert load_head_spec("experiment=yolo11_ors_plus", "model/head=custom") == {"name": "custom", "class_weight": 3}


@pytest.mark.parametrize(
    ("overrides", "key", "expected"),
    [
        ("model.head.box_loss=my_iou", "model.head.box_loss", "my_iou"),
        ("model.head.box_loss=inner_iou model.head.box_loss.ratio=0.8", "model.head.box_loss", INNER_IOU_SPEC),
        ("+model.head.box_loss.ratio=0.8 ++model.head.box_loss=inner_iou", "model.head.box_loss", INNER_IOU_SPEC),
        ("model.head.box_loss={ratio:0.8,name:inner_iou}", "model.head.box_loss", INNER_IOU_SPEC),
        ("model.head.assigner.top_k=13", "model.head.assigner", {"name": "task_aligned", "top_k": 13}),
        ("model.neck.depth=2 model.neck.name=my_neck", "model.neck", {"name": "my_neck", "depth": 2}),
        ("model.backbone.scale=s model.neck.name=yolo11", "model.neck.scale", "s"),
        ("solver=adamw solver.optimizer.beta2=0.9", "solver.optimizer", {"name": "adamw", "beta2": 0.9}),
        (
            "solver.lr_multipliers.head=2 solver.lr_multipliers.head.a=3",
            "solver.lr_multipliers",
            {"head": 2, "head.a": 3},
        ),
        ("callbacks=[a,{name:b,every:5}]", "callbacks", ["a", {"name": "b", "every": 5}]),
        ("augment.transforms=[cutout]", "augment.transforms", ["cutout"]),
    ],
)
def test_nested_override_sets_spec(overrides, key, expected):
    assert reduce(getitem, key.split("."), xraydet.load_config(overrides.split()).to_dict()) == expected


def test_resume_compares_nested_specs_by_name_and_options():
    overrides = ["experiment=demo", "model.head.box_loss=inner_iou", "model.head.box_loss.ratio=0.8"]
    write_yaml(Path("run/config.yaml"), xraydet.load_config(overrides).to_dict())
    for repeated_overrides in (overrides, ["model.head.box_loss=inner_iou"]):
        assert xraydet.load_config(["resume=run", *repeated_overrides]).model.head["box_loss"] == INNER_IOU_SPEC
    for override in ("model.head.box_loss=giou", "model.head.box_loss.ratio=0.7", "model.head.assigner.top_k=3"):
        with pytest.raises(xraydet.UserError, match="was trained with"):
            xraydet.load_config(["resume=run", override])


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["data.class_map.Gun=Weapon", "data.class_map.Hammer=null"], {"Gun": "Weapon", "Hammer": None}),
        (["data.class_map={Gun:Weapon,Hammer:null}"], {"Gun": "Weapon", "Hammer": None}),
        (["+data.class_map.name=a", "data.class_map={b:c}"], {"name": "a", "b": "c"}),
        (["data.class_map.No. 1 刀=007", "data.class_map.007=true"], {"No. 1 刀": "007", "007": "true"}),
    ],
)
def test_class_map_override_needs_no_prefix(overrides, expected):
    config = xraydet.load_config(overrides, "eval")
    assert config.data["class_map"] == expected
    assert "data.class_map" in config.get_override_keys()


@pytest.mark.parametrize("pattern", [r"^([a-z]{2,4})_\d+$", "[^/]+", "[abc]", "['\"]x", r"a=b|c\\", "2024"])
def test_group_by_override_is_one_text_value(pattern):
    override = f"data.group_by={pattern}"
    assert xraydet.load_config([override], "audit").data.group_by == pattern
    assert not has_sweep_override([quote_override(override, is_sweep=True)])


def test_sweep_passes_class_map_and_group_by_to_jobs():
    overrides = ["data=yolo", "data.class_map.Gun=007,null", r"data.group_by=(\d{2,3})_"]
    # Each job stores its config and then fails, because there is no dataset.
    get_error_message("audit", "--multirun", *overrides, "output_dir=sweep")
    configs = [read_yaml(f"sweep/{index}/config.yaml")["data"] for index in range(2)]
    assert [config["class_map"] for config in configs] == [{"Gun": "007"}, {"Gun": None}]
    assert configs[0]["group_by"] == r"(\d{2,3})_"
