"""Training objectives, and the trainer that runs them."""
