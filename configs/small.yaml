# ReSeND's head on a frozen encoder, in minutes on two cores. Evaluate it with the `resend` detector.
name: small
objective: pairs
recipe_batch: 64
model:
  encoder: resnet18.tv_in1k
  size: 224
  freeze_encoder: true
  shuffle_features: true
  head: {width: 384, depth: 1, heads: 6, embedding: 256, mlp_ratio: 1, orthogonal: true}
  loss: BCE
  optimizer: {name: adamw, lr: 0.00004, weight_decay: 0.05, warmup: 60}
data:
  pairing: batch
  batch_size: 64
  images_per_class: 4
  # In a short run, margin losses predict "different" for every pair if that is the majority label.
  different_per_same: 1
  held_out: 0.2
  max_images: 2000
  val_images: 256
  cached_views: 1
  augmentation: {jitter_probability: 0, greyscale: 0}
monitor:
  checkpoint_every: 500
trainer:
  precision: 32
  max_steps: 1500
  val_check_interval: 500
  log_every_n_steps: 10
