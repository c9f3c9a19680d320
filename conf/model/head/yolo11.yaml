name: yolo11
nms_iou: 0.5
class_weight: 0.5 # these three weight the loss terms
box_weight: 7.5
dfl_weight: 1.5
box_loss: ciou # iou, giou, diou, eiou, siou, wiou or inner_iou
assigner: task_aligned # options: top_k, alpha, beta, min_side
criterion: yolo
