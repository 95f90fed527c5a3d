"""The parameters of a fit: their layout in one vector, their starts and their bounds."""
