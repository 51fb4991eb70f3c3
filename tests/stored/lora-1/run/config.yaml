checksum: '8c18fa5284621549a1dc7e19b4f75d49'
format_version: 1
imports: []
model:
  d_model: 16
  num_heads: 4
  num_kv_heads: 2
  head_dim: 4
  ffn: swiglu
  d_ff_multiplier: 1.0
  d_ff_multiple: 256
  d_ff: 16
  norm: rmsnorm
  norm_eps: 1.0e-05
  bias: false
  qkv_bias: false
  scale_attention: true
  positions: rope
  rope_theta: 10000.0
  rope_pairing: halves
  rope_scaling: null
  relative_buckets: 32
  relative_max_distance: 128
  dropout: 0.1
  shared_dropout: false
  prefix_lm: null
  encoder_decoder: false
  num_layers: 2
  num_encoder_layers: 2
  vocab_size: 370
  max_length: 192
  tie_embeddings: false
  init: llama
  block: null
  encoder_block: null
  window: null
  window_every: 2
fit_vocabulary: false
init_from: base
fork_from: null
lora:
  rank: 2
  alpha: 6.0
  targets:
  - query
  - '1/down'
  also_train:
  - final_norm
freeze: []
frozen_precision: auto
data:
  train:
  - path:
    - corpus.txt
    weight: null
    task: null
  eval: null
  holdout: null
  task: null
  column: text
  tokenizer: null
  mixture_cap: null
  mixture_temperature: 1.0
objective:
  name: causal_lm
optimizer:
  name: adamw
  learning_rate: 0.01
  schedule: constant
  warmup_steps: 0
  hold_steps: 0
  decay_steps: null
  final_ratio: 0.1
  cooldown_steps: 0
  clip_norm: 1.0
  weight_decay: 0.1
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
z_loss: 0.0
steps: 2
batch_size: 8
length: 16
seed: 0
mesh:
  data: -1
  fsdp: -1
  tensor: 1
microbatches: auto
remat: auto
precision: auto
attention: auto
scan_layers: null
run_dir: run
time_limit: null
checkpoint:
  every: 2
  keep: 1
  keep_every: null
  best: null
  best_is: auto
eval:
  every: 500
  batches: 1
  tasks: []
log:
  every: 1
  wandb: null
profile:
  start: null
  steps: 3
fingerprints:
  data: '48f048e0df7e01b60ffb44ee82364b2b'
  tokenizer: daa063d5abf99b5f587a88b74a8ca5ff
reader_version: 3
started_from:
  model: base
  step: null
base:
  model: '/tmp/lora-1/base'
  from_run: '../base'
  step: null
  content: '3892a92af8ccd9d760c3f7db4d5c3ad0'
tokenizer_checksum: '0a15626cd1dce2592e424efb2be9d6de'
