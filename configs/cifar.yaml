# The ResNet-18 of the CIFAR benchmarks, on one device. Set data.root to the directory of CIFAR-10 or CIFAR-100.
name: CIFAR ResNet-18
objective: classifier
recipe_batch: 64
model:
  encoder: resnet18_cifar
  pretrained: false
  optimizer: {name: sgd, lr: 0.1, weight_decay: 0.0005, warmup: 0, schedule: steps, milestones: [0.5, 0.75, 0.9]}
data:
  batch_size: 64
  augmentation: {pad: 4, jitter_probability: 0, greyscale: 0}
trainer:
  max_epochs: 100
