name: ccfm
width: 256
