"""The length index, PromptDataset, and the order in which rows are drawn."""
