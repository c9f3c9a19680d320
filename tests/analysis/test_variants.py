from pathlib import Path

import pytest

from xraydet.analysis.runs import Run, find_runs
from xraydet.analysis.variants import group_runs_by_variant, tabulate_differing_options
from xraydet.config.compose import compose_config
from xraydet.files import write_json, write_yaml
from xraydet.registry import HEADS


def group_configs(*configs):
    runs = [Run(Path(str(seed)), {"name": "demo", "seed": seed} | config) for seed, config in enumerate(configs)]
    return group_runs_by_variant(runs)


def build_head_config(**options):
    return {"model": {"head": {"name": "plugin_head", **options}}}


@pytest.mark.parametrize(
    ("config", "equivalent_config"),
    [
        (build_head_config(box_loss="ciou"), build_head_config(box_loss={"name": "ciou"})),
        ({"model": {"head": {"name": "yolo11"}}}, {"model": {"head": HEADS.resolve_spec("yolo11")}}),
        ({"augment": {"transforms": ["blur"]}}, {"augment": {"transforms": [{"name": "blur"}]}}),
        ({"callbacks": []}, {"callbacks": [{"name": "wandb", "project": "xray"}]}),
        ({}, {"min_score": 0.001}),
        ({"data": {"allow_overlap": True, "crowd": "ignore"}}, {"data": {"allow_overlap": False, "crowd": None}}),
    ],
)
def test_equivalent_configs_form_one_variant(config, equivalent_config):
    (variant,) = group_configs(config, equivalent_config)
    assert variant.label == "demo"


@pytest.mark.parametrize(
    ("configs", "expected_labels"),
    [
        (
            [build_head_config(box_loss="ciou"), build_head_config(box_loss={"name": "inner", "ratio": 0.5})],
            ["demo (head.box_loss=ciou)", "demo (head.box_loss=inner)"],
        ),
        (
            [build_head_config(box_loss="inner"), build_head_config(box_loss={"name": "inner", "ratio": 0.5})],
            ["demo", "demo (head.box_loss.ratio=0.5)"],
        ),
        (
            [{"solver": {"lr_multipliers": {}}}, {"solver": {"lr_multipliers": {"backbone": 0.1}}}],
            ["demo", "demo (solver.lr_multipliers.backbone=0.1)"],
        ),
        (
            [{"model": {"attention": None}}, {"model": {"attention": {"neck": {"name": "se", "reduction": 4}}}}],
            ["demo", "demo (attention.neck=se)"],
        ),
        (
            [{"augment": {"transforms": []}}, {"augment": {"transforms": ["noise", {"name": "blur", "sigma": 2}]}}],
            ["demo (augment.transforms=[])", "demo (augment.transforms=[noise, blur(sigma=2)])"],
        ),
        (
            [{"model": {"head": {"name": name}}} for name in ("yolo11", "rtdetr")],
            ["demo (head=yolo11)", "demo (head=rtdetr)"],
        ),
    ],
)
def test_variant_labels_name_only_distinguishing_options(configs, expected_labels):
    assert [variant.label for variant in group_configs(*configs)] == expected_labels


def test_option_table_includes_options_omitted_from_labels():
    variants = group_configs(
        {"model": {"neck": {"name": "a", "width": 64, "depth": 2}}}, {"model": {"neck": {"name": "b", "width": 32}}}
    )
    assert [variant.label for variant in variants] == ["demo (neck=a)", "demo (neck=b)"]
    assert tabulate_differing_options(variants) == {"model.neck.name": ["a", "b"], "model.neck.width": ["64", "32"]}


def test_older_run_groups_with_equal_new_run_after_migration(monkeypatch):
    def add_scheduler(config):
        return config | {"solver": {"scheduler": "linear"} | config["solver"]}

    monkeypatch.setattr("xraydet.analysis.runs.migrate_run_config", add_scheduler)
    for seed, solver in enumerate([{}, {"scheduler": {"name": "linear"}}, {"scheduler": "cosine"}]):
        config = {"seed": seed, "solver": solver}
        write_yaml(Path(f"runs/{seed}/config.yaml"), config)
        metrics = {"split": "val", "split_fingerprint": "", "protocol": "coco", "settings": config}
        write_json(Path(f"runs/{seed}/metrics.json"), metrics)
    run_counts = {variant.label: len(variant.runs) for variant in group_runs_by_variant(find_runs(["runs"]))}
    assert run_counts == {"unnamed (solver.scheduler=linear)": 2, "unnamed (solver.scheduler=cosine)": 1}


def label_commands(*commands):
    return [
        variant.label for variant in group_configs(*(compose_config("train", line.split()).values for line in commands))
    ]


@pytest.mark.parametrize(
    ("overrides", "expected_label"),
    [
        ("model=yolov8n", "YOLOv8n"),
        ("model=yolov5m", "YOLOv5m"),
        ("model=yolov9t", "YOLOv9t"),
        ("model=yolov10n", "YOLOv10n"),
        ("model=yolov12l", "YOLOv12l"),
        ("model=yolov13l", "YOLOv13l"),
        ("model=yolo11_ors", "YOLO11-ORS"),
        ("model=rpr_detr", "RPR-DETR"),
        ("model=rtdetr_r34", "RT-DETR-R34"),
        ("model=rtdetr_l model/backbone=rgcspelan", "RT-DETR-L + RGCSPELAN"),
        ("model=rtdetr_r18 model/backbone=mobilenetv4 model/neck=hwd", "RT-DETR-R18 + MobileNetV4 + HWD"),
        ("model=faster_rcnn_r50", "Faster R-CNN"),
        ("model=yolov8m model.encoder.pyramid=null model.neck.resampling=rfpn", "YOLOv8m + RFPN + no SPPF"),
        ("model.backbone.min_level=2 model.attention.neck=se", "YOLO11n + P2 + SE after the neck"),
        ("model=yolov8n name=Ours", "Ours"),
    ],
)
def test_label_names_the_model_and_not_the_experiment(overrides, expected_label):
    assert label_commands(f"experiment=yolo11n_sixray {overrides}") == [expected_label]


def test_labels_show_recipes_only_for_equal_models():
    experiments = ("yolo11_ors_sixray", "yolo11_ors_plus", "faster_rcnn_r50_sixray")
    labels = label_commands(*(f"experiment={name}" for name in experiments))
    assert labels == ["YOLO11-ORS (sixray recipe)", "YOLO11-ORS (plus recipe)", "Faster R-CNN"]


def test_runs_of_different_experiments_share_a_row_only_if_their_options_are_equal():
    commands = ["experiment=yolov8n_sixray", "experiment=yolo11n_sixray model=yolov8n"]
    assert label_commands(*commands) == ["YOLOv8n"]
    assert label_commands(commands[0], f"{commands[1]} pad=0") == ["YOLOv8n (pad=114)", "YOLOv8n (pad=0)"]
