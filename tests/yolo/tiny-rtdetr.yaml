# An RT-DETR that builds and trains in a moment: 12 queries and two decoder layers.
nc: 2
backbone:
  - [-1, 1, Conv, [8, 3, 2]]
  - [-1, 1, Conv, [8, 3, 2]]
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, Conv, [16, 3, 2]]
head:
  - [[2, 3, 4], 1, RTDETRDecoder, [nc, 16, 12, 2, 2, 2, 16]]
