"""A sparse feed-forward layer: a router, and experts of which each token meets only a few."""
