"""Plans: integer programs from a call's sizes and addresses to its outputs and launches."""
