"""Image encoders from timm, torchvision, open_clip, transformers and users' modules."""
