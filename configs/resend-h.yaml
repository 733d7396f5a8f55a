# ReSeND with the hinge loss of Lu et al. (2023).
base: resend
name: ReSeND-H
model:
  loss: {class_path: Hinge, init_args: {delta: 0.01}}
