# Supervised contrastive learning (Khosla et al. 2020), on SimCLR's recipe.
base: simclr
name: SupCLR
model:
  supervised: true
trainer:
  max_epochs: 350
