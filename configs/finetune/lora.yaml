# Trains low-rank adapters and leaves the model as it is, at a size for a laptop. The data is a task's, or plain text:
#   llm-jax train finetune/lora data.train=train.tsv data.task=sst2
#   llm-jax train finetune/lora data.train=conversations.jsonl data.task=chat length=1024
init_from: HuggingFaceTB/SmolLM2-135M
lora: {rank: 8, alpha: 16}  # on every matrix of the layers
optimizer: {name: adamw, learning_rate: 0.0003, weight_decay: 0, beta2: 0.999, schedule: linear, warmup_steps: 5}
steps: 200
batch_size: 2  # Rows. Short examples are packed, several to a row.
length: 256
checkpoint: {every: 100, keep: 2}
eval: {every: 100, batches: 5}
