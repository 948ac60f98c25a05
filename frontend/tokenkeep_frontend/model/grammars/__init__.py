"""Grammars that force calls and JSON, as XGrammar's structural tags."""
