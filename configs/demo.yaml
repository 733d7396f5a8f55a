# The demo's recipe: a tiny network, trained from scratch on synthetic shapes.
name: demo
objective: pairs
recipe_batch: 48
model:
  encoder: test_resnet
  pretrained: false
  size: 48
  head: {width: 64, depth: 2, heads: 4, embedding: 32, init_std: 0.25}
  loss: BCE
  optimizer: {name: adamw, lr: 0.0005, encoder_lr_scale: 8, weight_decay: 0.02, warmup: 20, schedule: cosine}
data:
  batch_size: 48
  different_per_same: 1.5
  val_images: 256
  augmentation: {crop_scale: 0.9, flip: 0, jitter_probability: 0, greyscale: 0}
trainer:
  devices: 1
  precision: 32
  max_steps: 600
  val_check_interval: 200
  log_every_n_steps: 10
