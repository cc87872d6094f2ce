"""Train chest X-ray classifiers on many GPUs and ensemble them."""

__version__ = "0.1.0"
