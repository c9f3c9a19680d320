"""RT-DETR's head. Inside this module, boxes are normalized by the input's width and height."""

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from xraydet.config.base import Fraction, TransformerWidth
from xraydet.distributed import compute_loss_normalizer, get_world_size
from xraydet.layers.conv import build_batch_norm
from xraydet.layers.decoder import DecoderLayer, Memory
from xraydet.layers.mlp import MLP
from xraydet.modeling.criteria.rtdetr import QueryPredictions
from xraydet.modeling.criteria.yolo import DenseOutput
from xraydet.modeling.denoising import DenoisingQueries, build_denoising_queries
from xraydet.modeling.fuse import fuse_model
from xraydet.modeling.heads.yolo import YOLO11Head
from xraydet.modeling.stages import Head
from xraydet.ops.boxes import box_cxcywh_to_xyxy, scale_boxes
from xraydet.ops.grids import build_grid_coordinates, feature_map_to_tokens, get_spatial_size
from xraydet.ops.precision import disable_autocast, disable_fp16_autocast
from xraydet.registry import BOX_LOSSES, CRITERIA, HEADS, MATCHERS, Spec
from xraydet.structures import Candidates, FeatureShape, Targets

INVALID_ANCHOR_LOGIT = 1e4
"""For anchors at the image's border. The original uses infinity, which some operations turn into NaN."""
DENSE_CLASS_WEIGHT = 2.0
DENSE_CLASS_CHANNELS = 64
"""The dense head has the class weight of `yolo11_ors_plus`, and YOLO11n's width in place of the neck's."""


class RTDETROutput(NamedTuple):
    """The raw output of `RTDETRHead`."""

    predictions: QueryPredictions  # of the matching queries: from the query selection, then from each decoder layer
    denoising_predictions: QueryPredictions  # from each decoder layer; empty without denoising queries
    denoising_queries: DenoisingQueries | None
    input_size: tuple[int, int]  # height and width in pixels
    matching_costs: Tensor | None  # only if targets were given
    dense_output: DenseOutput | None = None  # only if targets were given, and the head has a `dense_weight`


class PredictionHead(nn.Module):
    """Maps queries [B, Q, hidden_dim] to float32 class logits [B, Q, K] and offsets [B, Q, 4] of their boxes' logits.

    Initially every score is 1% and every offset is 0.
    """

    def __init__(self, hidden_dim: int, num_classes: int) -> None:
        super().__init__()
        self.classify = nn.Linear(hidden_dim, num_classes)
        self.box = MLP(hidden_dim, hidden_dim, hidden_dim, 4)
        nn.init.constant_(self.classify.bias, -math.log(99))
        for parameter in self.box[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        return self.classify(queries).float(), self.box(queries).float()


@HEADS.register("rtdetr", capture_safe=True)
class RTDETRHead(Head):
    """Selects the highest-scoring locations as queries, and refines their boxes with a deformable decoder.

    Args:
        input_shapes: The neck's output shapes, highest resolution first.
        num_classes: The number of foreground classes.
        width: The decoder's hidden dimension.
        layers: The number of decoder layers.
        queries: The number of matching queries, and so of predicted boxes.
        denoising: The number of positive denoising queries per image. 0 disables denoising.
        label_noise: The probability that a denoising query gets a random label.
        box_noise: The scale of the noise on a denoising query's box.
        matchability: Use DEIM's class loss instead of the varifocal loss.
        class_weight: The weight of the criterion's `class` term.
        l1_weight: The weight of its `l1` term.
        box_weight: The weight of its `box` term, which is logged under the box loss's name. Further terms have 1.
        dense_weight: The weight of an auxiliary YOLO11 head's loss, which trains the features at every location from
            about ten anchors per target. That head does not run in inference. With 0 it is not built.
        box_loss: The loss of the `box` term.
        matcher: Selects the query that learns each target.
        criterion: Computes the loss terms. It is built as `Criterion(box_loss, matchability, **options)`.
    """

    def __init__(
        self,
        input_shapes: Sequence[FeatureShape],
        num_classes: int,
        *,
        width: TransformerWidth = 256,
        layers: Annotated[int, Field(ge=1, le=24)] = 3,
        queries: PositiveInt = 300,
        denoising: NonNegativeInt = 100,
        label_noise: Fraction = 0.25,
        box_noise: NonNegativeFloat = 1.0,
        matchability: bool = False,
        class_weight: PositiveFloat = 1.0,
        l1_weight: NonNegativeFloat = 5.0,
        box_weight: NonNegativeFloat = 2.0,
        dense_weight: NonNegativeFloat = 0.0,
        box_loss: Annotated[Spec, BOX_LOSSES] = "giou",
        matcher: Annotated[Spec, MATCHERS] = "hungarian",
        criterion: Annotated[Spec, CRITERIA] = "rtdetr",
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.num_queries = queries
        self.denoising = denoising
        self.label_noise = label_noise
        self.box_noise = box_noise
        self.first_stride = input_shapes[0].stride

        input_convs = [nn.Conv2d(shape.channels, width, 1, bias=False) for shape in input_shapes]
        # Not ConvNorm: the paper reports the size of a fused model that keeps these BatchNorms.
        self.project = nn.ModuleList(nn.Sequential(conv, build_batch_norm(width)) for conv in input_convs)
        self.prepare = nn.Linear(width, width)
        self.prepare_norm = nn.LayerNorm(width)
        self.selection = PredictionHead(width, num_classes)
        self.position = MLP(4, 2 * width, width)
        self.layers = nn.ModuleList(
            DecoderLayer(width, num_heads=8, num_levels=len(input_shapes), num_points=4, feedforward_dim=4 * width)
            for _ in range(layers)
        )
        self.readouts = nn.ModuleList(PredictionHead(width, num_classes) for _ in range(layers))
        self.label_table = nn.Embedding(num_classes, width).requires_grad_(denoising > 0)
        for layer in (*input_convs, self.prepare, *self.position.get_linear_layers()):
            nn.init.xavier_uniform_(layer.get_parameter("weight"))

        self.matcher = MATCHERS.build(matcher)
        self.criterion = CRITERIA.build(criterion, BOX_LOSSES.build(box_loss), matchability)
        self.loss_weights = {"class": class_weight, "l1": l1_weight, "box": box_weight}
        self.box_loss_name = BOX_LOSSES.resolve_spec(box_loss)["name"]
        self.dense_weight = dense_weight
        self.dense_head: YOLO11Head | None = None
        if dense_weight:  # It is built last, so that the other modules' initial weights do not depend on it.
            self.dense_head = YOLO11Head(
                input_shapes, num_classes, class_weight=DENSE_CLASS_WEIGHT, class_channels=DENSE_CLASS_CHANNELS
            )

    def forward(self, features: list[Tensor], targets: Targets | None = None) -> RTDETROutput:
        height, width = get_spatial_size(features[0])
        input_size = (height * self.first_stride, width * self.first_stride)
        denoising_queries = None
        if targets is not None:
            targets = _normalize_targets(targets, input_size)
            if self.denoising:
                denoising_queries = build_denoising_queries(
                    targets,
                    num_classes=self.num_classes,
                    budget=self.denoising,
                    label_noise=self.label_noise,
                    box_noise=self.box_noise,
                )

        tokens = [feature_map_to_tokens(project(x)) for project, x in zip(self.project, features, strict=True)]
        memory = Memory(torch.cat(tokens, 1).float(), [get_spatial_size(x) for x in features])
        with disable_fp16_autocast(memory.tokens):
            queries, logits, boxes = self._select_queries(memory.tokens, _build_anchors(features))
            decoded = self._run_decoder(queries.detach(), boxes.detach(), memory, denoising_queries)

        slot_count = decoded.logits.shape[2] - logits.shape[1]
        denoising_predictions = QueryPredictions(decoded.logits[:, :, :slot_count], decoded.boxes[:, :, :slot_count])
        predictions = QueryPredictions(
            torch.cat([logits[None], decoded.logits[:, :, slot_count:]]),
            torch.cat([boxes[None], decoded.boxes[:, :, slot_count:]]),
        )
        matching_costs = None
        if targets is not None:
            with torch.no_grad(), disable_autocast(memory.tokens):
                matching_costs = self.matcher.compute_costs(predictions.logits, predictions.boxes, targets)
        dense_output = self.dense_head(features) if self.dense_head and targets is not None else None
        return RTDETROutput(
            predictions, denoising_predictions, denoising_queries, input_size, matching_costs, dense_output
        )

    def _select_queries(self, tokens: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the features, logits and boxes of the top tokens, whose scores the loss trains to predict IoU."""
        is_valid = ((anchors > 0.01) & (anchors < 0.99)).all(-1, keepdim=True)
        anchor_logits = torch.where(is_valid, _inverse_sigmoid(anchors), INVALID_ANCHOR_LOGIT)
        with torch.no_grad():  # only the selected tokens need gradients, and they are computed again below
            all_logits = self.selection.classify(self.prepare_norm(self.prepare(tokens * is_valid))).float()
        top_indices = all_logits.amax(-1).topk(torch.sym_min(self.num_queries, anchors.shape[0])).indices
        top_tokens = tokens.gather(1, top_indices[..., None].expand(-1, -1, tokens.shape[2]))
        queries = self.prepare_norm(self.prepare(top_tokens * is_valid[top_indices]))
        logits, box_offsets = self.selection(queries)
        return queries, logits, (box_offsets + anchor_logits[top_indices]).sigmoid()

    def _run_decoder(
        self, queries: Tensor, boxes: Tensor, memory: Memory, denoising_queries: DenoisingQueries | None
    ) -> QueryPredictions:
        """Return every layer's predictions, for the denoising queries followed by the matching queries."""
        attention_mask = None
        if denoising_queries is not None:
            attention_mask = denoising_queries.build_attention_mask(queries.shape[1])
            label_embeddings = self.label_table(denoising_queries.labels) * denoising_queries.targets.valid[..., None]
            queries = torch.cat([label_embeddings, queries], 1)
            boxes = torch.cat([_inverse_sigmoid(denoising_queries.boxes).sigmoid(), boxes], 1)
        reference_boxes = boxes
        layer_logits = []
        layer_boxes = []
        for layer, prediction_head in zip(self.layers, self.readouts, strict=True):
            queries = layer(queries, self.position(reference_boxes), reference_boxes, memory, attention_mask)
            logits, box_offsets = prediction_head(queries)
            layer_logits.append(logits)
            # "Look forward twice": a layer's loss also reaches the previous layer's offsets, but no earlier ones.
            layer_boxes.append((box_offsets + _inverse_sigmoid(boxes)).sigmoid())
            boxes = (box_offsets + _inverse_sigmoid(reference_boxes)).sigmoid()
            reference_boxes = boxes.detach()
        return QueryPredictions(torch.stack(layer_logits), torch.stack(layer_boxes))

    def loss(self, output: RTDETROutput, targets: Targets) -> dict[str, Tensor]:
        """Return the last layer's terms, and others by prefix: earlier layers' `aux_`, denoising's `dn_`, `dense_`."""
        assert output.matching_costs is not None, "forward was called without targets"
        matches = self.matcher(output.matching_costs, targets.valid)
        dense_terms = self._compute_dense_terms(output.dense_output, targets)
        targets = _normalize_targets(targets, output.input_size)
        target_count = targets.valid.sum()
        layer_sums = self.criterion(output.predictions, targets, matches)
        layer_terms = self._weight_terms(layer_sums, target_count)
        terms = {name: values[-1] for name, values in layer_terms.items()}
        terms |= {f"aux_{name}": values[:-1].sum() for name, values in layer_terms.items()}
        queries = output.denoising_queries
        if queries is not None:
            matches = queries.build_matches().expand(len(self.layers), -1, -1)
            layer_sums = self.criterion(output.denoising_predictions, queries.targets, matches, queries.is_used)
            layer_terms = self._weight_terms(layer_sums, target_count * queries.group_count)
            terms |= {f"dn_{name}": values.sum() for name, values in layer_terms.items()}
        return terms | dense_terms

    def _compute_dense_terms(self, output: DenseOutput | None, targets: Targets) -> dict[str, Tensor]:
        """Return the dense head's weighted terms. YOLO's criterion multiplies by the batch size, which this undoes."""
        if self.dense_head is None or output is None:
            return {}
        scale = self.dense_weight / (len(output.logits) * get_world_size())
        return {f"dense_{name}": scale * value for name, value in self.dense_head.loss(output, targets).items()}

    def _weight_terms(self, sums: dict[str, Tensor], target_count: Tensor) -> dict[str, Tensor]:
        """Multiply the criterion's `sums` by their weights, and divide them by the number of targets on all ranks."""
        normalizer = compute_loss_normalizer(target_count)
        terms = {}
        for name, values in sums.items():
            logged_name = self.box_loss_name if name == "box" else name
            terms[logged_name] = self.loss_weights.get(name, 1.0) * values / normalizer
        return terms

    def decode(self, output: RTDETROutput) -> Candidates:
        height, width = output.input_size
        boxes = scale_boxes(box_cxcywh_to_xyxy(output.predictions.boxes[-1]), width, height)
        return Candidates(boxes, output.predictions.logits[-1].sigmoid())

    def get_class_parameter_names(self) -> list[str]:
        query_names = [name for name in self.state_dict() if ".classify." in name and "dense_head." not in name]
        dense_names = self.dense_head.get_class_parameter_names() if self.dense_head else []
        return [*query_names, "label_table.weight", *(f"dense_head.{name}" for name in dense_names)]

    def fused(self) -> nn.Module:
        head = fuse_model(self)
        head.dense_head = None
        return head


def _build_anchors(features: list[Tensor]) -> Tensor:
    """Return a cxcywh box [tokens, 4] at every location. Its side is 0.05 at the first level, and doubles with each."""
    anchors = []
    for level, feature_map in enumerate(features):
        height, width = get_spatial_size(feature_map)
        column, row = (build_grid_coordinates(feature_map) + 0.5).unbind(-1)
        side = torch.full_like(row, 0.05 * 2**level)
        anchors.append(torch.stack([column / width, row / height, side, side], -1))
    return torch.cat(anchors)


def _normalize_targets(targets: Targets, input_size: tuple[int, int]) -> Targets:
    height, width = input_size
    return Targets(scale_boxes(targets.boxes, 1 / width, 1 / height), targets.labels, targets.valid)


def _inverse_sigmoid(x: Tensor) -> Tensor:
    return (x.clamp(min=1e-5) / (1 - x).clamp(min=1e-5)).log()
