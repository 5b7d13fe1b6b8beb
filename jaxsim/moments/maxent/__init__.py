"""The maximum-entropy (zero-information) closure."""
