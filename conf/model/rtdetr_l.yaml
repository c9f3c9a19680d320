defaults:
  - backbone: hgnetv2
  - encoder: aifi
  - neck: ccfm
  - head: rtdetr
  - _self_

neck:
  # The channels within a fusion block, as a fraction of `width`.
  expansion: ${if_component:ccfm,rfpn,hwd,carafe,wavelet_pool,1.0}
head:
  layers: ${if_component:rtdetr,6}
