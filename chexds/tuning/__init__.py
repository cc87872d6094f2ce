"""`chexds tune`: searching a config's settings with Optuna, on the validation set alone."""
