"""Conversions for verl, TRL and vLLM. Importing one does not import its library."""
