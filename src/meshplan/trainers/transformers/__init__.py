"""Hugging Face model code, as under Trainer, TRL, Axolotl, LLaMA-Factory and ms-swift."""
