"""What the tests are made of: tiny checkpoints, hand-made steps, and processes."""
