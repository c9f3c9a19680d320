name: wavelet_pool
width: 256
