"""Finds a model's files, audits them and reads them. No code from a checkpoint is ever run."""
