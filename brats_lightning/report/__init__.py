"""The HTML report of scored runs, and the review page of predictions."""
