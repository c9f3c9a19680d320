name: xpi8
root: ${oc.env:XRAYDET_DATA,datasets}/xpi8
