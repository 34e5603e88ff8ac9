"""llama.cpp's GGUF files. Their settings, tensors and tokenizer are given the form that a Hugging Face folder has."""
