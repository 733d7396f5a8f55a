# CutMix (Yun et al. 2019): 8 devices of 32 images.
base: resnet
name: CutMix
model:
  cutmix: 1.0
  optimizer: {nesterov: true, milestones: [0.25, 0.5, 0.75]}
trainer:
  max_epochs: 300
