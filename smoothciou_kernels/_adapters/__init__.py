"""What the patches for transformers and torchvision share."""
