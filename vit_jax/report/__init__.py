"""From the records of runs to tables, pictures and HTML."""
