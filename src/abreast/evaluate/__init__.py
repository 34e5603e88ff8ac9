"""``abreast eval``: from data sets and models, through a work folder, to reports."""
