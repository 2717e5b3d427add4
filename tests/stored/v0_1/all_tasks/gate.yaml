scripted/accuracy: {at_least: 0.01}
judge: {task: judge}
perplexity_gap: off
