# ReSeND as published: 33,000 steps of 4,096 pairs, with two loaded images for each pair.
name: ReSeND
objective: pairs
recipe_batch: 8192
model:
  encoder: resnet18.tv_in1k
  size: 224
  head: {width: 768, depth: 4, heads: 12, embedding: 256}
  loss: CompressedMSE
  optimizer: {name: lars, lr: 0.008, momentum: 0.9, weight_decay: 0.0005, warmup: 500, schedule: constant}
data:
  pairing: independent
  batch_size: 512
  pairs_per_step: 4096
  different_per_same: 20
trainer:
  max_steps: 33000
