name: resnet
depth: 18
pool: ${if_equal:${model.neck.name},wavelet_pool,haar,max} # the paper's WaveletPool model also changes the stem
min_level: 3 # the first feature level; 2 adds P2, at stride 4
