name: yolo11
scale: ${oc.select:model.backbone.scale,n}
pyramid: sppf # or brsp
attention: c2psa # osem, or a registered attention block such as cbam, se or eca
