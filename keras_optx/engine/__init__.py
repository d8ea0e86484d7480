"""Who is trained: the variables, their gradients and their model, and what can be told of past steps."""
