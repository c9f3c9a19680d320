name: yolo
pyramid: sppf # brsp, or null
attention: null # c2psa, osem, or a registered attention block such as cbam, se or eca
