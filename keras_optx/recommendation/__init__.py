"""What `recommended` is made of: its optimizer, its choices for each variable, and its part in `fit`."""
