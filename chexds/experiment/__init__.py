"""The config, the run folder and MLflow tracking."""
