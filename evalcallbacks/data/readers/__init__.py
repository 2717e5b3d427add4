"""File format readers. They return numbered rows and do not interpret the fields."""
