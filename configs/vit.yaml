# DeiT-B (Touvron et al. 2021): 8 devices of 128 images.
name: ViT
objective: classifier
recipe_batch: 1024
model:
  encoder: deit_base_patch16_224
  pretrained: false
  cutmix: 1.0
  mixup: 0.8
  label_smoothing: 0.1
  optimizer: {name: adamw, lr: 0.001, weight_decay: 0.05, decay_vectors: false, warmup: 0.0167, schedule: cosine}
data:
  batch_size: 128
  augmentation: {crop_scale: 0.08, jitter_probability: 0, greyscale: 0, rand_augment: 9}
trainer:
  max_epochs: 300
