"""The Weights & Biases back end."""
