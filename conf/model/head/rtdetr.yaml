name: rtdetr
width: 256
layers: ${if_equal:${oc.select:model.backbone.depth,0},34,4,3} # RT-DETR-R34 has four
queries: 300
denoising: 100 # positive denoising queries per image; 0 disables denoising
label_noise: 0.25 # the probability that a denoising query gets a random label
box_noise: 1.0
matchability: false # DEIM's class loss instead of the varifocal loss
class_weight: 1.0 # these three weight the loss terms
l1_weight: 5.0
box_weight: 2.0
dense_weight: 0.0 # weights an auxiliary YOLO11 head, which only training runs; 0 omits it
box_loss: giou # iou, diou, ciou, eiou, siou, wiou or inner_iou
matcher: hungarian # options: class_weight, l1_weight, giou_weight, alpha, gamma
criterion: rtdetr # options: varifocal_alpha, varifocal_gamma, matchability_gamma
