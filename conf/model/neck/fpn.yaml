name: fpn
width: 256
