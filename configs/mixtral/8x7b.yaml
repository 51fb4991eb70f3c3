# Mixtral's paper gives no recipe, so this is Llama 2's.
extends: llama2/7b
model: {preset: mixtral-8x7b}
mesh: {expert: 8}
