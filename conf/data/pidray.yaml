name: pidray
root: ${oc.env:XRAYDET_DATA,datasets}/pidray
