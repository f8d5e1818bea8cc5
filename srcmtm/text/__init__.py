"""Line input, language tags and subword tokenization."""
