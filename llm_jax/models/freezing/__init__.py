"""Training fewer weights: names for parts of the tree, adapters, and the division into trained and frozen."""
