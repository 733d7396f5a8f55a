# CSI (Tack et al. 2020): 4 devices of 32 images, each seen in two views and four rotations.
base: simclr
name: CSI
recipe_batch: 128
model:
  rotations: true
  temperature: 0.5
  projection: {kind: csi}
  optimizer: {lr: 1.0}
data:
  batch_size: 32
  augmentation: {jitter: 0.4, hue: 0.1, blur: 0}
