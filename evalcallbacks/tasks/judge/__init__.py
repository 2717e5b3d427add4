"""LLM-as-a-judge evaluation of completions, with diagnostics of the judge itself."""
