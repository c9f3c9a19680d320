name: yolov13
scale: ${oc.select:model.backbone.scale,n}
resampling: default # rfpn selects SNI and GSConvE
