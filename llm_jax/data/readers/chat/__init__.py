"""Conversations as a kind of task."""
