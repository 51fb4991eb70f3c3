# T5's pretraining, with the paper's batch of a million tokens. Point data.train at C4.
extends: t5/base
model: {preset: switch-base-8, dropout: 0}
steps: 550_000
mesh: {data: 1, fsdp: -1}
