# Trains low-rank adapters on a task's targets, and leaves the model as it is, at a size for a laptop:
#   llm-jax train finetune/lora data.train=train.tsv data.task=sst2
#   llm-jax train finetune/lora data.train=chats.jsonl data.task=chat length=1024 init_from=MODEL
extends: finetune/decoder
lora: {rank: 8, alpha: 16}  # on every matrix of the layers
optimizer: {name: adamw, learning_rate: 0.0003, weight_decay: 0, beta2: 0.999}
