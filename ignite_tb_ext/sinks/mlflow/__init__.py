"""The MLflow back end."""
