"""The passes that rewrite a model, and their report."""
