defaults:
  - backbone: rgcspelan
  - encoder: pola_cglu
  - neck: rfpn
  - head: rtdetr
