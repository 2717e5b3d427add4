# The reference model, evaluated every 250 steps and stopped when no benchmark is expected to gain min_gain.
# The learning rate is constant, because the final step is unknown. PlateauStopping applies the cooldown.
name: tinystories_plateau
checkpoint_every: 4000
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
  learning_rate: 1.0e-3
  embedding_boost: 3
  schedule: constant
  warmup_steps: 300
  weight_decay: 0.1

trainer:
  max_steps: 24000

benchmark:
  every_n_steps: 250

plateau:
  min_gain: 0.02
  cooldown: 0.1
