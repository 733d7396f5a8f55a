# Cross-entropy on ImageNet, as torchvision's first ResNet weights were trained: 8 devices of 32 images.
name: ResNet
objective: classifier
recipe_batch: 256
model:
  encoder: resnet101
  pretrained: false
  optimizer: {name: sgd, lr: 0.1, weight_decay: 0.0001, warmup: 0, schedule: steps}
data:
  batch_size: 32
  augmentation: {crop_scale: 0.08, jitter_probability: 0, greyscale: 0}
trainer:
  max_epochs: 90
  sync_batchnorm: false
