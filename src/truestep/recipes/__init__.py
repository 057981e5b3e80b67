"""The recipe, its reader and the bundled ones."""
