name: yolo
root: ${oc.env:XRAYDET_DATA,datasets}/yolo
classes: null # class names in label order; they must agree with those that the dataset defines
