name: rfpn
width: 256
