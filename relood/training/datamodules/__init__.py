"""LightningDataModules for images, pairs and episodes."""
