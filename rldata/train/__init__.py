"""A compact GRPO trainer."""
