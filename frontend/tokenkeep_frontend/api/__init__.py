"""What each route accepts and answers. Nothing here touches a socket or imports a tokenizer."""
