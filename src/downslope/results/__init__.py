"""What follows from a solution: uncertainty, predictions, reports and saved files."""
