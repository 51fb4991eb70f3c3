"""peft's LoRA adapters, in and out."""
