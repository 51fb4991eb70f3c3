"""Conversations as ids, through a chat template."""
