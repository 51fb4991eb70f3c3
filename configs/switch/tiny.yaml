# t5/tiny with eight experts in the second layer of each stack, at the same FLOPs a token.
extends: t5/tiny
model: {num_experts: 8, experts_per_token: 1, experts_every: 2}
