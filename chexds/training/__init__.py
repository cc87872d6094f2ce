"""Training one member, on any number of ranks."""
