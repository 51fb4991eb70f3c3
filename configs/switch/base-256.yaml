extends: switch/base-8
model: {preset: switch-base-256}
