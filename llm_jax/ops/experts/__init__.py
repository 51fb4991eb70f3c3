"""Takes each token through the experts that it has chosen.

Beside the legend of `ops`: X is the number of experts, C a token's choices among them, and N a device's tokens.
"""
