"""What stands behind a `Template`: Jinja, or the Python that some makers ship in its place."""
