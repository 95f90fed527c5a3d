"""Ties and priors: what is known of the parameters apart from the rows."""
