# A short pre-training against style (domain) shift, for any timm encoder. Evaluate it with the `auto` detector.
name: style
objective: style
recipe_batch: 32
model:
  encoder: vit_small_patch14_dinov2.lvd142m
  # `lr` applies to a transformer's linear map; a convolutional encoder's layers get lr × encoder_lr_scale.
  optimizer: {name: adamw, lr: 0.002, encoder_lr_scale: 0.2, weight_decay: 0, warmup: 0.1, schedule: cosine}
data:
  batch_size: 32
  max_images: 4000
  val_images: 64
  augmentation: {crop_scale: 1, jitter_probability: 0, greyscale: 0}
trainer:
  max_steps: 250
  log_every_n_steps: 10
