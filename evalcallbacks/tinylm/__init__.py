"""The reference trainer: a small GPT, its data pipeline and its LightningModule. Only the CLI imports it."""
