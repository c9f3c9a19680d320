name: yolov8
scale: n # s, m, l or x; the neck follows it
min_level: 3 # the first feature level; 2 adds P2, at stride 4
