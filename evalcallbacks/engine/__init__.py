"""The inference engine: computes log-probabilities and completions with a model that is being trained."""
