name: yolo11
scale: n # s, m, l or x; the encoder and the neck follow it
