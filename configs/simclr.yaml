# SimCLR (Chen et al. 2020): 32 devices of 128 images, with a learning rate of 0.3 per 256 images.
name: SimCLR
objective: contrastive
recipe_batch: 4096
model:
  encoder: resnet101
  pretrained: false
  temperature: 0.1
  optimizer: {name: lars, lr: 4.8, weight_decay: 0.000001, decay_vectors: false, warmup: 0.1, schedule: cosine}
data:
  batch_size: 128
  augmentation: {crop_scale: 0.08, jitter: 0.8, hue: 0.2, jitter_probability: 0.8, greyscale: 0.2, blur: 0.5}
trainer:
  max_epochs: 100
