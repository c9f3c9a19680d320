name: yolov9
scale: t # or s; the neck follows it
min_level: 3 # the first feature level; 2 adds P2, at stride 4
