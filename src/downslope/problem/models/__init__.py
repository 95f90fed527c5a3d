"""A model's definition, and how it sees columns of text, categories and large whole numbers."""
