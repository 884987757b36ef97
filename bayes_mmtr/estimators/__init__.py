"""Settings, checking them, and the scikit-learn face of a `Result`."""
