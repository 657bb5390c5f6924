"""Files to Records: the readers, and the row layouts that people use."""
