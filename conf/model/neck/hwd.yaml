name: hwd
width: 256
