"""Programs to machine code: source generation, the compiler, the cache and loading."""
