"""SGLang, or its router, over HTTP."""
