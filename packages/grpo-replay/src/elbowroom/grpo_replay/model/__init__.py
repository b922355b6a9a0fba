"""The language model as a policy: loading, scoring completions, the KL reference and saving."""
