name: opixray
root: ${oc.env:XRAYDET_DATA,datasets}/opixray
benign: null # a directory of additional benign images
