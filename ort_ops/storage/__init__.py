"""A model as a file holds it: reading and writing, external data, and the stored form of our nodes."""
