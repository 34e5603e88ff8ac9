"""What a chat model reads and writes beyond plain text: tools, calls and reasoning."""
