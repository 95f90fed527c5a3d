"""Mathematical functions as inline vector code, and calls to libraries for the others."""
