name: coco
root: ${oc.env:XRAYDET_DATA,datasets}/coco
