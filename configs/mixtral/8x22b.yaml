extends: mixtral/8x7b
model: {preset: mixtral-8x22b}
