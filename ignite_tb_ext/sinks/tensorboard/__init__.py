"""The TensorBoard back end."""
