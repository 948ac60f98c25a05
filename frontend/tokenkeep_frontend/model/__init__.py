"""A model, from its files alone: its tokenizer, template and formats, and the grammars made with them."""
