"""LightningModules, one for each training objective."""
