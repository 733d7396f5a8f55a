# ReSeND's published network, steps and pairs, with each step's 4,096 pairs sampled from one batch per device.
base: resend
name: ReSeND (batch)
recipe_batch: null
data:
  pairing: batch
  batch_size: 256
monitor:
  checkpoint_every: 3000
trainer:
  val_check_interval: 3000
