"""Hand-set stochastic gradient descent: update rules, schedules, sampling and stop rules."""
