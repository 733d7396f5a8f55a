# The best recipe: the episodic head of the `auto` detector, on frozen encoders. Add diverse image sets with data.sets.
name: relood
objective: episodic
recipe_batch: 768
model:
  loss: BCE
  optimizer: {name: adamw, lr: 0.003, weight_decay: 1, warmup: 0.1, schedule: cosine}
data:
  max_images: 4000
  val_images: 256
monitor:
  checkpoint_every: 500
trainer:
  precision: 32
  max_steps: 1000
  val_check_interval: 250
