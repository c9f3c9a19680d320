name: dvxray
root: ${oc.env:XRAYDET_DATA,datasets}/dvxray
