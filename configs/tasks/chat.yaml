# Conversations: `messages`, ShareGPT's `conversations`, Alpaca's columns, or `prompt` with `completion`.
kind: chat
