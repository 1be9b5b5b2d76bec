"""Dataset layouts. Each layout turns file names into cases."""
