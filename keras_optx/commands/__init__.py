"""Programs that use the package from above."""
