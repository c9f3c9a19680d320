"""The models have the sizes that the papers' tables imply, for five classes at 640 x 640."""

import pytest
import torch

from tests.helpers import load_train_config
from xraydet.evaluation.complexity import count_gflops, count_parameters
from xraydet.modeling import build_detector, fuse_model

RGCSPELAN = "model/backbone=rgcspelan"
POLA = "model/encoder=pola_cglu"
RFPN = "model/neck=rfpn"
DETR = "experiment=rtdetr_r18_opixray"
YOLO = "experiment=yolo11n_sixray"
VARIANTS = {  # unfused and fused parameters, and GFLOPs
    DETR: (20_087_908, 19_877_924, 58.03),
    f"{DETR} {RGCSPELAN}": (14_144_260, 13_849_412, 45.54),
    f"{DETR} {POLA}": (20_263_068, 20_053_084, 57.96),
    f"{DETR} {RFPN}": (19_794_788, 19_585_060, 57.45),
    f"{DETR} {RGCSPELAN} {POLA}": (14_319_420, 14_024_572, 45.47),
    f"{DETR} {RGCSPELAN} {RFPN}": (13_851_140, 13_556_548, 44.95),
    f"{DETR} {POLA} {RFPN}": (19_969_948, 19_760_220, 57.37),
    "experiment=rpr_detr_opixray": (14_026_300, 13_731_708, 44.88),
    f"{DETR} model/backbone=resnet34": (31_325_837, 31_112_141, 90.14),
    f"{DETR} model/neck=hwd": (19_432_548, 19_222_564, 56.74),
    f"{DETR} model/neck=carafe": (20_236_532, 20_026_220, 58.43),
    f"{DETR} model/neck=wavelet_pool": (19_325_028, 19_115_556, 62.04),
    f"{DETR} model/backbone=convnextv2": (12_188_684, 11_983_628, 32.96),
    f"{DETR} model/backbone=mobilenetv4": (11_520_228, 11_315_172, 28.10),
    f"{DETR} model/backbone=efficientvit": (10_913_316, 10_708_260, 28.34),
    YOLO: (2_590_815, 2_583_127, 6.38),
    f"{YOLO} model.encoder.attention=osem": (2_544_863, 2_537_559, 6.34),
    f"{YOLO} model.encoder.pyramid=brsp": (2_731_171, 2_723_483, 6.48),
    "experiment=yolo11_ors_sixray": (2_685_219, 2_677_915, 6.44),
    f"{YOLO} model.encoder.attention=cbam": (2_526_657, 2_519_353, 6.32),
    f"{YOLO} model.encoder.attention=se": (2_526_559, 2_519_255, 6.32),
    f"{YOLO} model.encoder.attention=eca": (2_524_516, 2_517_212, 6.32),
    "model=yolov5m": (25_068_031, 25_048_111, 63.96),
    "model=yolov8n": (3_011_823, 3_006_623, 8.09),
    "model=yolov8m": (25_859_215, 25_842_655, 78.70),
    "model=yolov9t": (2_006_383, 1_971_759, 7.60),
    "model=yolov10n": (2_708_990, 2_266_143, 6.59),
    "model=yolo11m": (20_056_863, 20_033_887, 67.78),
    "model=yolov12m": (19_612_959, 19_580_383, 62.75),
    "model=yolov12l": (26_448_671, 26_397_407, 88.62),
    # The reference implementation does not fold the BatchNorms of its separable convolutions.
    "model=yolov13l": (26_936_710, 26_884_630 - 10_752, 90.62),
}
STAGE_COUNTS = {  # unfused parameters of the backbone, the encoder, the neck and the head
    "model=yolov5m": (10_691_040, 1_476_864, 8_679_168, 4_220_959),
    "model=yolov8n": (1_108_048, 164_608, 986_880, 752_287),
    "model=yolov8m": (11_024_688, 831_168, 10_224_768, 3_778_591),
    "model=yolov9t": (667_376, 41_344, 729_696, 567_967),
    "model=yolov10n": (784_592, 414_336, 646_784, 863_278),
    "model=yolov12m": (10_794_304, 0, 7_403_776, 1_414_879),
    "model=yolov12l": (14_853_952, 0, 10_179_840, 1_414_879),
    "model=yolov13l": (9_959_584, 0, 15_562_247, 1_414_879),
}


def build_model(*overrides):
    return build_detector(load_train_config("data=synthetic", *overrides).model, 5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_has_expected_size(variant):
    unfused_count, fused_count, gflops = VARIANTS[variant]
    model = build_model(*variant.split())
    *stage_counts, total_count = count_parameters(model).values()
    assert total_count == unfused_count
    if variant in STAGE_COUNTS:
        assert tuple(stage_counts) == STAGE_COUNTS[variant]
    fused_model = fuse_model(model)
    assert count_parameters(fused_model)["total"] == fused_count
    assert count_gflops(fused_model, (640, 640))["total"] == pytest.approx(gflops, rel=0.005)


@pytest.mark.parametrize(
    ("overrides", "unfused_count"),
    [
        ("model=yolo11n model.backbone.scale=s", 9_429_727),
        ("model=yolo11n model.backbone.scale=l", 25_314_335),
        ("model=yolo11n model.backbone.scale=x", 56_879_551),
        ("model=yolov5m model.backbone.scale=x", 97_204_223),
        ("model=yolov8n model.backbone.scale=x", 68_157_423),
        ("model=yolov9t model.backbone.scale=s", 7_289_343),
        ("model=yolov10n model.backbone.scale=s", 8_070_222),
        ("model=yolov10n model.backbone.scale=x", 31_664_510),
        ("model=yolov13l model.backbone.mlp_ratio=1.5", 27_569_958),
        ("model=yolov13l model.backbone.scale=n", 2_460_886),
    ],
)
def test_scale_has_parameter_count_of_reference_implementation(overrides, unfused_count):
    with torch.device("meta"):
        assert count_parameters(build_model(*overrides.split()))["total"] == unfused_count
