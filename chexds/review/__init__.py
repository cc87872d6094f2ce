"""`chexds review`: a local page of a run's errors, with their images."""
