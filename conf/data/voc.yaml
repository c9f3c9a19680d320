name: voc
root: ${oc.env:XRAYDET_DATA,datasets}/voc
classes: null # class names; null uses labelmap.txt, or else the annotated names
unlabelled: leave_out # an image without an XML file is skipped (leave_out) or benign (benign)
