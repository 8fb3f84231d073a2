"""The passes for the operators that users define."""
