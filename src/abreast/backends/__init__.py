"""What runs a program. A backend never sees a model, only ops."""
