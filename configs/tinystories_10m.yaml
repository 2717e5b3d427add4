# The reference run: about 10M parameters on TinyStories, evaluated at steps 4,000, 8,000 and 12,000.
# For a local copy of the text, add: --data.path FILE
name: tinystories_10m
checkpoint_every: 2000
perplexity_tokens: 65536

data:
  path: hf://datasets/roneneldan/TinyStories/TinyStoriesV2-GPT4-train.txt
  vocab_size: 4096
  batch_size: 64

model:
  width: 320
  layers: 7
  heads: 5
  block_size: 256
  dropout: 0.0
  learning_rate: 1.5e-3
  embedding_boost: 3
  schedule: cosine
  warmup_steps: 300
  weight_decay: 0.1

trainer:
  max_steps: 12000

benchmark:
  steps: [4000, 8000, 12000]
