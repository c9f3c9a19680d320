name: aifi
width: 256
