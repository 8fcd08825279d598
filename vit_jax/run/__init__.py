"""The one lifecycle of a run: claim, resume, fit, score and finish."""
