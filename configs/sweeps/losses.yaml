# The ten loss settings of Lu et al. (2023). `--base small --benchmark FILE` runs them at a small scale.
base: resend
benchmark: paper
seeds: [0]
variants:
  MSE c=1: {model.loss: CompressedMSE, model.loss.c: 1}
  MSE c=10: {model.loss: CompressedMSE, model.loss.c: 10}
  MSE c=50: {model.loss: CompressedMSE, model.loss.c: 50}
  BCE: {model.loss: BCE}
  BCE focal: {model.loss: Focal, model.loss.gamma: 3, model.loss.base: BCE}
  SCE: {model.loss: SCE}
  SCE focal: {model.loss: Focal, model.loss.gamma: 3, model.loss.base: SCE}
  hinge delta=1: {model.loss: Hinge, model.loss.delta: 1}
  hinge delta=0.1: {model.loss: Hinge, model.loss.delta: 0.1}
  hinge delta=0.01: {model.loss: Hinge, model.loss.delta: 0.01}
