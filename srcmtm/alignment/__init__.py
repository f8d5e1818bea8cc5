"""Statistical word alignment. It imports torch only if an encoder is requested."""
