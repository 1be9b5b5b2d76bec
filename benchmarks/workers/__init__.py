"""What each side of a benchmark runs, in a process of its own. Each prints its figure as its last line."""
