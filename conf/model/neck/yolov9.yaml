name: yolov9
scale: ${if_equal:${oc.select:model.backbone.scale,t},s,s,t}
resampling: default # rfpn selects SNI and GSConvE
