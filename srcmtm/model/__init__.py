"""The Transformer, its config and its directory format."""
