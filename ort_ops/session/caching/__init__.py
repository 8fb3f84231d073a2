"""The load cache: what a session started on, kept for the next process."""
