"""Scores of a predicted label map against the truth."""
