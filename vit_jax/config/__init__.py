"""What a run can be told: the fields, their rules, and how they are loaded."""
