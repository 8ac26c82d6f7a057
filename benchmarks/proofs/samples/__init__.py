"""Generated files that are damaged, wrongly named or made to exhaust a reader."""
