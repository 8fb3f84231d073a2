"""A model in memory: small edits, patterns, function bodies and inlining."""
