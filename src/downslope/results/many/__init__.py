"""The results of many fits: kept as arrays, summarised, used to predict, and saved."""
