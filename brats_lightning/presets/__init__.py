"""The BraTS tasks and scoring rules, as data."""
