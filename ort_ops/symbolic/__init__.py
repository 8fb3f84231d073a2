"""What shape rules are written in: symbolic sizes, the facts of a value, and a node as a rule sees it."""
