"""downslope beside its fastest peers. Each topic is a module with `rows()`."""
