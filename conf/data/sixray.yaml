name: sixray
root: ${oc.env:XRAYDET_DATA,datasets}/sixray
benign: true # include the benign images
benign_share: 0.5 # fraction of benign images in each training epoch
image_set: null # 10, 100 or 1000 selects the official lists in ImageSet/ instead of a generated split
