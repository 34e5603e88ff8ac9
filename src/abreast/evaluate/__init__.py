"""``abreast eval``: from datasets and models, through a work folder, to reports."""
