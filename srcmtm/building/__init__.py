"""The pipeline from a corpus to a fast model."""
