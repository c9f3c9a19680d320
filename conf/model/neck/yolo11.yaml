name: yolo11
scale: ${oc.select:model.backbone.scale,n}
# resampling=rfpn selects SNI and GSConvE
