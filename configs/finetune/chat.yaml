# Teaches a model the assistant's turns of conversations, at a size for a laptop:
#   llm-jax train finetune/chat data.train=conversations.jsonl
init_from: HuggingFaceTB/SmolLM2-135M
data: {task: chat}
objective: {name: text_to_text}
optimizer: {name: adafactor, learning_rate: 0.001, schedule: linear, warmup_steps: 5}
steps: 30  # A quarter of an hour on two cores. Raise it for more than a few hundred conversations.
batch_size: 2  # Rows. Short conversations are packed, several to a row.
length: 1024
checkpoint: {every: 15, keep: 2}
eval: {every: 15, batches: 5}
