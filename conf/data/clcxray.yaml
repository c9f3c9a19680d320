name: clcxray
root: ${oc.env:XRAYDET_DATA,datasets}/clcxray
