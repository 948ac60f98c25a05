"""A model, from its files alone: its tokenizer, template and formats, and the prompts and grammars made with them."""
