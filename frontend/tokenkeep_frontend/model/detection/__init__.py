"""Which formats a model writes: those that read back the turns that its template renders."""
