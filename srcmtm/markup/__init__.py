"""Text to segments and back: protection, segmentation and restoration."""
