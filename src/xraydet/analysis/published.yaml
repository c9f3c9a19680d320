# The results that the two papers print, with their digits. Scores are percentages, and `params_fused` is in millions.
# A row that a paper repeats in a later table is listed once. Models are spelled as `report` names them.
# A column is a key of metrics.json or profile.json, or `ap50 CLASS`. An empty string is a value that is not given.

- source: the RPR-DETR paper, Table 1
  dataset: opixray
  columns: &detr_columns [precision, recall, map50, map50_95, gflops, params_fused]
  rows:
    YOLOv5m: [87.4, 83.0, 88.7, 43.3, 64.0, 25.0]
    YOLOv8m: [88.2, 84.8, 88.9, 42.6, 78.7, 25.8]
    YOLO11m: [87.8, 84.6, 89.0, 43.0, 67.7, 20.0]
    YOLOv12m: [87.7, 83.4, 88.7, 43.0, 59.5, 19.6]
    YOLOv12l: [87.6, 84.6, 88.6, 42.6, 82.0, 26.4]
    YOLOv13l: [89.0, 84.6, 89.0, 42.2, 84.3, 26.9]
    RT-DETR-R18: [91.6, 88.7, 88.8, 40.8, 57.0, 19.9]
    RT-DETR-R34: [92.8, 89.1, 89.6, 41.4, 88.8, 31.1]
    RPR-DETR: [93.1, 89.1, 90.0, 41.1, 44.1, 13.7]

- source: the RPR-DETR paper, Table 1, which takes RT-DETR (HGNetV2) from another study
  dataset: opixray
  columns: *detr_columns
  rows:
    RT-DETR-L: ["", "", 89.8, 38.9, 110.0, 32.0]

- source: the RPR-DETR paper, Table 2
  dataset: opixray
  device: NVIDIA A800
  columns: [gflops, params_fused, latency_ms, peak_memory_mb] # The paper gives the memory in GB.
  rows:
    RT-DETR-R18: [57.0, 19.9, 32.3, 243]
    RPR-DETR: [44.1, 13.7, 32.7, 202]

- source: the RPR-DETR paper, Table 3, which takes them from other studies
  dataset: opixray
  columns: &opixray_classes
    [ap50 Straight_Knife, ap50 Multi-tool_Knife, ap50 Folding_Knife, ap50 Utility_Knife, ap50 Scissor, map50]
  rows:
    AEFNet: [76.3, 95.9, 94.1, 80.8, 99.0, 89.2]
    GADet-L: [54.0, 85.2, 81.8, 77.5, 89.8, 77.7]
    FDTNet: [74.6, 91.2, 91.5, 85.2, 97.6, 88.0]
    AO-DETR: [63.0, 88.4, 84.8, 77.7, 90.1, 80.8]

- source: the RPR-DETR paper, Table 3
  dataset: opixray
  columns: *opixray_classes
  rows:
    RT-DETR-R18: [75.6, 93.7, 91.6, 86.8, 96.4, 88.8]
    RPR-DETR: [75.7, 95.4, 94.8, 86.6, 97.4, 90.0]

- source: the RPR-DETR paper, Table 4
  dataset: opixray
  columns: &score_columns [precision, recall, map50, map50_95]
  subsets:
    OL1:
      RT-DETR-R18: [93.6, 90.1, 90.7, 42.6]
      RPR-DETR: [93.6, 90.3, 91.3, 42.2]
    OL2:
      RT-DETR-R18: [90.1, 88.3, 87.6, 39.5]
      RPR-DETR: [91.9, 88.0, 87.4, 40.7]
    OL3:
      RT-DETR-R18: [90.2, 82.7, 86.0, 38.7]
      RPR-DETR: [92.1, 86.2, 89.2, 38.7]

- source: the RPR-DETR paper, Table 5
  dataset: opixray
  columns: *detr_columns
  rows:
    RT-DETR-R18 + ConvNeXtV2: [90.2, 86.7, 87.9, 40.2, 31.9, 12.3]
    RT-DETR-R18 + MobileNetV4: [91.2, 84.6, 86.5, 39.9, 39.5, 11.3]
    RT-DETR-R18 + EfficientViT: [89.6, 85.1, 85.3, 38.5, 27.2, 10.7]

- source: the RPR-DETR paper, Table 6
  dataset: opixray
  columns: *detr_columns
  rows:
    RT-DETR-R18 + HWD: [90.9, 88.2, 89.0, 41.4, 55.6, 19.2]
    RT-DETR-R18 + CARAFE: [92.6, 88.8, 89.3, 41.5, 57.3, 20.0]
    RT-DETR-R18 + WaveletPool: [92.2, 88.4, 88.8, 40.7, 60.9, 19.1]

- source: the RPR-DETR paper, Table 7
  dataset: opixray
  columns: *detr_columns
  rows:
    RT-DETR-R18 + RGCSPELAN: [92.1, 88.7, 89.2, 41.0, 44.5, 13.8]
    RT-DETR-R18 + Pola-CGLU: [92.9, 88.1, 89.2, 41.0, 57.2, 20.1]
    RT-DETR-R18 + RFPN: [92.2, 89.2, 89.5, 41.1, 56.4, 19.6]
    RT-DETR-R18 + RGCSPELAN + Pola-CGLU: [93.6, 88.6, 89.0, 40.6, 44.7, 14.0]
    RT-DETR-R18 + RGCSPELAN + RFPN: [92.8, 88.6, 89.1, 40.7, 43.9, 13.6]
    RT-DETR-R18 + Pola-CGLU + RFPN: [93.2, 88.5, 89.3, 41.5, 56.6, 19.8]

- source: the RPR-DETR paper, Table 8
  dataset: dvxray
  columns: *detr_columns
  rows:
    YOLOv8m: [89.9, 79.6, 87.8, 70.9, 78.7, 25.8]
    YOLO11m: [89.9, 78.3, 86.6, 67.2, 67.7, 20.0]
    YOLOv12m: [90.8, 76.6, 85.7, 66.1, 59.5, 19.6]
    YOLOv13l: [90.3, 81.6, 89.3, 72.1, 84.4, 26.9]
    RT-DETR-R18: [93.1, 85.0, 89.4, 71.3, 57.0, 19.9]
    RPR-DETR: [94.7, 85.6, 90.8, 73.7, 44.1, 13.7]

- source: the YOLO11-ORS paper, Table 4
  dataset: sixray
  device: NVIDIA GeForce RTX 4060
  columns: &yolo_columns [precision, recall, map50, map50_95, params_fused, gflops, fps]
  rows:
    Faster R-CNN: [53.2, 58.7, 88.2, 60.0, 41.37, 216.5, 12]
    YOLOv8n: [93.2, 87.8, 92.5, 70.3, 3.01, 8.1, 149]
    YOLOv9t: [93.7, 88.5, 92.9, 72.5, 1.97, 7.6, 179]
    YOLOv10n: [91.6, 87.3, 92.2, 71.4, 2.27, 6.5, 244]
    YOLO11n: [92.2, 89.3, 92.9, 71.8, 2.73, 6.6, 145]
    YOLO11-ORS: [93.8, 89.1, 94.1, 72.7, 2.68, 6.4, 156]

- source: the YOLO11-ORS paper, Table 2
  dataset: sixray
  device: NVIDIA GeForce RTX 4060
  columns: *yolo_columns
  rows:
    YOLO11n + OSEM: [92.1, 89.1, 93.4, 72.3, 2.54, 6.3, 163]
    YOLO11n + BRSP: [93.4, 89.1, 93.2, 72.5, 2.72, 6.4, 164]

- source: the YOLO11-ORS paper, Table 3
  dataset: sixray
  device: NVIDIA GeForce RTX 4060
  columns: *yolo_columns
  rows:
    YOLO11n + CBAM: [91.3, 85.9, 90.9, 66.7, 3.39, 10.8, 110]
    YOLO11n + SE: [91.0, 85.9, 91.3, 66.7, 3.44, 9.8, 135]
    YOLO11n + ECA: [91.4, 84.2, 91.5, 66.5, 3.43, 10.6, 143]

- source: the YOLO11-ORS paper, Table 5
  dataset: sixray
  columns: [ap50 Gun, ap50 Knife, ap50 Scissors, ap50 Pliers, ap50 Wrench, map50]
  rows:
    Faster R-CNN: [96.9, 84.5, 83.4, 89.8, 86.2, 88.2]
    YOLOv8n: [98.8, 90.8, 92.3, 92.4, 88.0, 92.5]
    YOLOv9t: [99.0, 91.5, 92.8, 93.0, 88.3, 92.9]
    YOLOv10n: [98.9, 92.2, 92.0, 92.1, 85.9, 92.2]
    YOLO11n: [98.9, 91.6, 91.9, 93.4, 88.6, 92.9]
    YOLO11-ORS: [99.0, 92.9, 95.2, 93.8, 89.5, 94.1]

- source: the YOLO11-ORS paper, Table 6, which selects its own subsets
  dataset: sixray
  columns: *score_columns
  subsets:
    clutter:
      YOLO11n: [94.9, 92.0, 95.1, 77.0]
      YOLO11n + OSEM: [95.9, 93.4, 96.2, 77.9]
      YOLO11n + BRSP: [93.9, 93.6, 95.4, 77.5]
      YOLO11-ORS: [95.0, 92.9, 96.5, 77.1]
    overlap:
      YOLO11n: [90.6, 87.5, 91.3, 69.1]
      YOLO11n + OSEM: [91.3, 88.6, 93.0, 69.4]
      YOLO11n + BRSP: [91.9, 87.2, 92.2, 70.0]
      YOLO11-ORS: [93.4, 87.4, 93.0, 70.0]
    small:
      YOLO11n: [91.4, 86.6, 90.9, 64.9]
      YOLO11n + OSEM: [90.3, 87.2, 91.7, 65.2]
      YOLO11n + BRSP: [92.6, 85.6, 90.9, 64.8]
      YOLO11-ORS: [92.7, 85.9, 91.9, 65.3]
    difficult:
      YOLO11n: [92.3, 87.2, 91.4, 69.4]
      YOLO11n + OSEM: [91.1, 88.4, 92.6, 69.9]
      YOLO11n + BRSP: [93.2, 87.6, 92.2, 69.8]
      YOLO11-ORS: [93.5, 88.0, 93.1, 70.2]

- source: the YOLO11-ORS paper, Table 7
  dataset: opixray
  columns: *score_columns
  rows:
    YOLO11n: [89.5, 86.2, 88.9, 42.1]
    YOLO11n + OSEM: [89.0, 85.5, 89.6, 42.5]
    YOLO11n + BRSP: [91.2, 85.3, 89.8, 42.5]
    YOLO11-ORS: [90.7, 87.1, 90.1, 42.9]

- source: the YOLO11-ORS paper, Table 8
  dataset: opixray
  columns: [map50, map50_95]
  subsets:
    OL1:
      YOLO11n: [89.5, 43.6]
      YOLO11n + OSEM: [89.8, 43.8]
      YOLO11n + BRSP: [91.5, 43.6]
      YOLO11-ORS: [92.0, 44.3]
    OL2:
      YOLO11n: [88.3, 41.3]
      YOLO11n + OSEM: [89.5, 42.0]
      YOLO11n + BRSP: [88.5, 41.9]
      YOLO11-ORS: [88.1, 42.0]
    OL3:
      YOLO11n: [88.7, 40.2]
      YOLO11n + OSEM: [88.8, 40.6]
      YOLO11n + BRSP: [87.5, 41.6]
      YOLO11-ORS: [88.5, 41.7]

- source: the YOLO11-ORS paper, Table 9
  dataset: xpi8
  columns:
    [ap50 Kitchen_Knife, ap50 Knife, ap50 Scissors, ap50 Screwdriver, ap50 Wrench, ap50 Gun, ap50 Hammer, ap50 Lighter, map50]
  rows:
    YOLO11n: [99.4, 99.3, 99.1, 99.3, 99.3, 99.2, 99.4, 99.5, 99.3]
    YOLO11-ORS: [99.5, 99.5, 99.4, 99.5, 99.5, 98.9, 99.5, 99.5, 99.4]
