name: hgnetv2
scale: l
min_level: 3 # the first feature level; 2 adds P2, at stride 4
