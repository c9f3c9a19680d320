name: hixray
root: ${oc.env:XRAYDET_DATA,datasets}/hixray
