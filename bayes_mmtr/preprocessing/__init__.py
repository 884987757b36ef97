"""From arrays and labels to scaled rows, and the problem that the fitters solve."""
