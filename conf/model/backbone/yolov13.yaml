name: yolov13
scale: n # s, m, l or x; the neck follows it
min_level: 3 # the first feature level; 2 adds P2, at stride 4
mlp_ratio: null # 1.2 at the scales l and x, where the released code has 1.5; otherwise 2
