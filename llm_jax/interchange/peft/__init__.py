"""peft's LoRA adapters, in and out."""

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
