# Supervised CSI: positives share their class and their rotation.
base: csi
name: SupCSI
model:
  supervised: true
  temperature: 0.07
