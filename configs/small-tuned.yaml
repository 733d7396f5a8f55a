# ReSeND trained end to end on 64 px images, in minutes on two cores. It only demonstrates that training works.
name: small-tuned
objective: pairs
recipe_batch: 64
model:
  encoder: resnet18.tv_in1k
  size: 64
  freeze_statistics: true
  head: {width: 192, depth: 2, heads: 6, embedding: 256, init_std: 0.07}
  loss: BCE
  optimizer: {name: adamw, lr: 0.0005, encoder_lr_scale: 0.04, weight_decay: 0.05, warmup: 30}
data:
  pairing: batch
  batch_size: 64
  images_per_class: 8
  # In a short run, margin losses predict "different" for every pair if that is the majority label.
  different_per_same: 1
  held_out: 0.2
  augmentation: {jitter_probability: 0, greyscale: 0}
monitor:
  checkpoint_every: 100
trainer:
  max_steps: 800
  val_check_interval: 100
  log_every_n_steps: 10
